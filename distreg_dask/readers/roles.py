"""Choosing the columns' roles from a first table, and checking later options against them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from distreg_dask.errors import InputError, listing, suggestion
from distreg_dask.readers import limits
from distreg_dask.readers.cells import Cells
from distreg_dask.readers.names import Names, folded
from distreg_dask.readers.options import ReadOptions, flag
from distreg_dask.readers.schema import Schema
from distreg_dask.readers.table import Batch, Table
from distreg_dask.readers.transforms import Transform

_ARRAY_OPTIONS = ("points", "offsets", "ids", "obsm")
_ID_NAME = re.compile(r"(^|[ .])(id|index|idx|row|rowid|rownames|serial|key)$")
_FEW_ROWS = 20  # With fewer, any column may look like ids or codes by chance.


def infer_schema(
    table: Table, options: ReadOptions, among_files: bool, elsewhere: Sequence[str]
) -> tuple[Schema, list[str]]:
    """The roles of a first table's columns, judged on its first batch, and warnings about them.

    `among_files` says that the table is one of a collection, and `elsewhere` names the targets
    that a table of targets brings.
    """
    sample = next((batch for batch in table.read(table.columns) if len(batch)), None)
    if sample is None:
        raise InputError(f"{table.label} has no rows. Give a row per point.")
    cells = Cells(table, sample, options.decimal)
    schema = _named_roles(table, options, among_files)
    taken = _columns_with_roles(table, schema)
    free = [name for name in table.columns if name not in taken]
    features = _features(table, options, free)
    leaks = [name for name in table.names.matching(*elsewhere) if name in features]
    leaks = [name for name in leaks if name not in options.features]
    features = [name for name in features if name not in leaks]
    if not features:
        raise InputError(
            f"{table.label} has no column left to describe the points: its columns are "
            f"{listing(table.columns)}. Check --features and --ignore."
        )
    forced = set(table.names.matching(*options.categorical))
    text = {name for name in features if name in forced or cells.kind(sample, name) == "text"}
    numeric = tuple(name for name in features if name not in text)
    used = {*features, *leaks}
    spare = [name for name in free if name not in used]
    extras = [name for name in spare if _groups_rows(cells, sample, name)][: limits.EXTRA_COLUMNS]
    schema = replace(
        schema,
        numeric=numeric,
        categorical=tuple(name for name in features if name in text),
        extras=tuple(extras),
        ignored=(*(name for name in spare if name not in extras), *leaks),
        transforms=_transforms(options, numeric),
    )
    notes = [f"Column {name!r} of the points is not a feature: it is a target." for name in leaks]
    return schema, notes + _suspicions(cells, sample, schema, options)


def reconcile(schema: Schema, options: ReadOptions) -> Schema:
    """The schema with any new targets, once the options are known not to contradict it."""
    _check_named_roles(schema, options)
    _check_features(schema, options)
    new: tuple[str, ...] = ()
    if options.targets is None:
        known = Names(schema.targets, "the study")
        new = tuple(name for name in options.target if known.find(name) is None)
    others = Names((schema.bag, schema.weight or "", *schema.features, *schema.covariates), "")
    for name in new:
        if others.find(name) is not None:
            raise _contradiction(f"--target {name}", "that column has another role")
    named = {folded(name) for name in options.target if options.targets is None}
    return replace(
        schema,
        targets=schema.targets + new,
        ignored=tuple(name for name in schema.ignored if folded(name) not in named),
        aggregate=options.aggregate or schema.aggregate,
        # Stored points may hold gaps once any were let in, so that choice is for good.
        missing="impute" if schema.missing == "impute" else options.missing or schema.missing,
    )


def inherited(options: ReadOptions, schema: Schema | None) -> ReadOptions:
    """The options, with what the schema remembers filled in where they say nothing."""
    if schema is None:
        return options
    remembered = {key: schema.arrays.get(key) for key in _ARRAY_OPTIONS}
    remembered |= {"weight": schema.weight, "missing": schema.missing}
    return replace(
        options,
        no_header=options.no_header or schema.no_header,
        **{key: getattr(options, key) or value for key, value in remembered.items()},
    )


def _named_roles(table: Table, options: ReadOptions, among_files: bool) -> Schema:
    bag_from: str | None = options.bag_from
    bag = table.bag or options.bag or "bag"
    if bag_from is None and table.names.find(bag) is None:
        if options.bag:
            table.names.require(bag, "--bag")
        if not (table.one_bag or among_files):
            raise InputError(
                f"{table.label} has no column named 'bag'. Say which of {listing(table.columns, 8)} "
                "holds the bags' ids with --bag, or give --bag-from file if the file is one bag."
            )
        bag_from = "file"
    if options.weight:
        table.names.require(options.weight, "--weight")
    covariates = options.covariate or table.covariates
    targets = options.target or table.targets
    if options.targets is not None:
        covariates, targets = tuple(name for name in covariates if table.names.find(name)), ()
    return Schema(
        bag=options.bag or bag,
        weight=options.weight or table.weight,
        targets=targets,
        covariates=covariates,
        width=len(table.unnamed),
        arrays={key: name for key in _ARRAY_OPTIONS if (name := getattr(options, key))},
        aggregate=options.aggregate,
        missing=options.missing or "error",
        bag_from=bag_from,
        no_header=options.no_header,
    )


def _columns_with_roles(table: Table, schema: Schema) -> set[str]:
    roles = [(schema.bag, "--bag"), (schema.weight, "--weight")]
    roles += [(name, "--target") for name in schema.targets]
    roles += [(name, "--covariate") for name in schema.covariates]
    taken: dict[str, str] = {}
    for name, role in roles:
        column = None if name is None else table.names.find(name)
        if column is not None and taken.setdefault(column, role) != role:
            raise InputError(
                f"Column {column!r} is given as both {taken[column]} and {role}. Choose one."
            )
    return {*taken, *table.targets, *table.covariates, table.bag or "", table.weight or ""}


def _features(table: Table, options: ReadOptions, free: list[str]) -> list[str]:
    for key in ("features", "ignore", "categorical"):
        for pattern in getattr(options, key):
            may_be_a_target = key == "categorical" and options.targets is not None
            if not table.names.matching(pattern) and not may_be_a_target:
                raise InputError(
                    f"{flag(key)} {pattern!r} matches no column of {table.label}. "
                    f"{suggestion(pattern, table.columns)}"
                )
    outright = {table.names.find(name) for name in (*options.features, *options.categorical)}
    chosen = set(table.names.matching(*options.features) if options.features else free)
    chosen -= set(table.aside) - outright
    chosen -= set(table.names.matching(*options.ignore))
    return [name for name in free if name in chosen]


def _transforms(options: ReadOptions, numeric: Iterable[str]) -> dict[str, str]:
    """The rule for each transformed column. The last pattern that matches a column decides."""
    numeric = list(numeric)
    names = Names(numeric, "the points")
    rules = {}
    for text in options.transform:
        transform = Transform.parse(text)
        if not (columns := names.matching(transform.pattern)):
            raise InputError(
                f"--transform {text!r} matches no numeric feature. "
                f"{suggestion(transform.pattern, numeric)}"
            )
        rules |= dict.fromkeys(columns, transform.rule)
    return {name: rules[name] for name in numeric if not rules.get(name, "none").startswith("none")}


def _groups_rows(cells: Cells, sample: Batch, name: str) -> bool:
    """Whether a column sorts rows into groups, as opposed to naming or measuring them."""
    try:
        texts = cells.labels(_head(sample, name), name)[1]
    except InputError:
        return False
    rows = min(len(sample), 4 * limits.CATEGORY_LEVELS)
    if len(texts) > _FEW_ROWS and any(re.fullmatch(r"-?\d*\.\d+(e.*)?", text) for text in texts):
        return False
    return len(texts) <= max(_FEW_ROWS, rows // 2)


def _head(sample: Batch, name: str) -> Batch:
    rows = 4 * limits.CATEGORY_LEVELS
    return Batch({name: sample.columns[name][:rows]}, sample.rows[:rows])


def _suspicions(cells: Cells, sample: Batch, schema: Schema, options: ReadOptions) -> list[str]:
    """Warnings about features that look like row ids, or like integer codes for categories."""
    row_ids, codes = [], []
    for name in schema.features if len(sample) >= _FEW_ROWS else ():
        head = _head(sample, name)
        if name in options.features:
            continue
        if name in schema.categorical:
            if len(cells.labels(head, name)[1]) > 0.9 * len(head):
                row_ids.append(name)
            continue
        values = cells.numbers(head, name)
        values = np.unique(values[np.isfinite(values)])
        if len(values) < 3 or (values != np.round(values)).any():
            continue
        span = values[-1] - values[0] + 1
        if _ID_NAME.search(folded(name)) or len(values) == len(head) > 0.9 * span:
            row_ids.append(name)
        elif len(values) <= 12 and span <= 1.5 * len(values) and values[0] in (0, 1):
            codes.append(name)
    notes = []
    if row_ids:
        notes.append(
            f"Used as features, but they look like ids: {listing(row_ids)}. "
            "If they are, leave them out with --ignore."
        )
    if codes:
        notes.append(
            f"Read as numbers, but they look like codes for categories: {listing(codes)}. "
            "If they are, name them with --categorical."
        )
    return notes


def _check_named_roles(schema: Schema, options: ReadOptions) -> None:
    for key, fixed in (("bag", schema.bag), ("weight", schema.weight)):
        given = getattr(options, key)
        if given is not None and folded(given) != folded(fixed or ""):
            reason = f"its {key} column is {fixed!r}" if fixed else "it has no weights"
            raise _contradiction(f"{flag(key)} {given}", reason)
    if options.no_header and not schema.width:
        raise _contradiction("--no-header", "its columns are matched by name")
    covariates = Names(schema.covariates, "the study")
    for name in options.covariate if options.targets is None else ():
        if covariates.find(name) is None:
            raise _contradiction(f"--covariate {name}", "it has no such covariate")


def _check_features(schema: Schema, options: ReadOptions) -> None:
    features = Names(schema.features, "the study")
    if dropped := features.matching(*options.ignore):
        raise _contradiction("--ignore", f"its features include {listing(dropped)}")
    if options.features:
        chosen = set(features.matching(*options.features))
        if left_out := [name for name in schema.features if name not in chosen]:
            raise _contradiction("--features", f"its features include {listing(left_out)}")
        for pattern in options.features:
            if not features.matching(pattern):
                raise _contradiction("--features", f"none of its features matches {pattern!r}")
    numbers = [*schema.numeric, *(name for name, kind in schema.kinds.items() if kind == "number")]
    if recast := Names(numbers, "the study").matching(*options.categorical):
        raise _contradiction("--categorical", f"it reads {listing(recast)} as numbers")
    if options.transform and _transforms(options, schema.numeric) != schema.transforms:
        fixed = listing(f"{name}={rule}" for name, rule in schema.transforms.items())
        raise _contradiction("--transform", f"its transforms are {fixed or 'none'}")


def _contradiction(option: str, reason: str) -> InputError:
    return InputError(
        f"{option} contradicts the study: {reason}. The first add fixes the columns' roles, "
        "so leave the option out, or start a new study."
    )
