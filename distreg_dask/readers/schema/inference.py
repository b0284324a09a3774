"""Choosing the columns' roles from a first table."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from distreg_dask.errors import InputError, listing, suggestion
from distreg_dask.readers import limits
from distreg_dask.readers.cells import Cells
from distreg_dask.readers.names import Names
from distreg_dask.readers.options import ARRAY_OPTIONS, ReadOptions, flag
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.schema.input_warnings import FEW_ROWS, doubtful_features
from distreg_dask.readers.table import Batch, SourceTable, index_columns
from distreg_dask.readers.transforms import Transform

_SAMPLE_ROWS = 40_000


def infer_schema(
    table: SourceTable, options: ReadOptions, among_files: bool, elsewhere: Sequence[str]
) -> tuple[Schema, list[str]]:
    """The roles of a first table's columns, judged on its first batch, and warnings about them.

    `among_files` says that the table is one of a collection, and `elsewhere` names the targets
    that a table of targets brings.
    """
    sample = next((batch for batch in table.read(table.columns) if len(batch)), None)
    if sample is None:
        raise InputError(f"{table.label} has no rows. Give a row per point.")
    cells = Cells(table, sample, options.decimal)
    head = sample.head(_SAMPLE_ROWS)
    schema = _named_roles(table, options, among_files)
    taken = _columns_with_roles(table, schema)
    free = [name for name in table.columns if name not in taken]
    features = _features(table, options, free, elsewhere)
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
    row_labels = index_columns(spare)
    groupings = (
        name for name in spare if name not in row_labels and _groups_rows(cells, head, name)
    )
    extras = list(islice(groupings, limits.EXTRA_COLUMNS))
    schema = replace(
        schema,
        numeric=numeric,
        categorical=tuple(name for name in features if name in text),
        extras=tuple(extras),
        ignored=(*(name for name in spare if name not in extras), *leaks),
        transforms=transform_rules(options, numeric),
    )
    notes = [f"Column {name!r} of the points is not a feature: it is a target." for name in leaks]
    if not table.self_describing:
        notes += doubtful_features(cells, head, schema, vouched=options.features)
    return schema, notes


def _named_roles(table: SourceTable, options: ReadOptions, among_files: bool) -> Schema:
    bag_from: str | None = options.bag_from
    bag = table.bag or options.bag or "bag"
    if bag_from is None and table.names.find(bag) is None:
        if options.bag:
            table.names.require(bag, "--bag")
        if not (table.one_bag or among_files):
            raise InputError(
                f"{table.label} has no column named 'bag'. Name the column of ids with --bag "
                f"({listing(table.columns, 8)}), or give --bag-from file if it is all one bag."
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
        arrays={key: name for key in ARRAY_OPTIONS if (name := getattr(options, key))},
        aggregate=options.aggregate,
        missing=options.missing or "error",
        bag_from=bag_from,
        no_header=options.no_header,
    )


def _columns_with_roles(table: SourceTable, schema: Schema) -> set[str]:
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


def _features(
    table: SourceTable, options: ReadOptions, free: list[str], elsewhere: Sequence[str]
) -> list[str]:
    anywhere = Names([*table.columns, *elsewhere, *options.covariate], table.label)
    for key in ("features", "ignore", "categorical"):
        for pattern in getattr(options, key):
            if not (table.names if key == "features" else anywhere).matching(pattern):
                raise InputError(
                    f"{flag(key)} {pattern!r} matches no column of {table.label}. "
                    f"{suggestion(pattern, table.columns)}"
                )
    outright = {table.names.find(name) for name in (*options.features, *options.categorical)}
    chosen = set(table.names.matching(*options.features) if options.features else free)
    chosen -= set(table.aside) - outright
    chosen -= set(table.names.matching(*options.ignore))
    return [name for name in free if name in chosen]


def transform_rules(options: ReadOptions, numeric: Iterable[str]) -> dict[str, str]:
    """The rule for each transformed column. The last pattern that matches a column decides."""
    numeric = list(numeric)
    names = Names(numeric, "the points")
    rules: dict[str, str] = {}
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
        texts = cells.labels(sample, name)[1]
    except InputError:
        return False
    if len(texts) > FEW_ROWS and any(re.fullmatch(r"-?\d*\.\d+(e.*)?", text) for text in texts):
        return False
    return len(texts) <= max(FEW_ROWS, len(sample) // 2)
