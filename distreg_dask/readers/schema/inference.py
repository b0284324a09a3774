"""Inferring the columns' roles from the first table that a study reads."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from distreg_dask.errors import InputError, listing, suggestion
from distreg_dask.readers import limits
from distreg_dask.readers.cell_parser import CellParser
from distreg_dask.readers.column_lookup import ColumnLookup
from distreg_dask.readers.events.times import holds_dates
from distreg_dask.readers.options import ARRAY_OPTIONS, ReadOptions, flag
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.schema.event_tables import as_points
from distreg_dask.readers.schema.input_warnings import FEW_ROWS, sample_warnings
from distreg_dask.readers.table import RowBatch, SourceTable, index_columns
from distreg_dask.readers.transforms import Transform

_SAMPLE_ROWS = 40_000


def infer_schema(
    source: SourceTable, options: ReadOptions, is_one_of_many: bool, external_targets: Sequence[str]
) -> tuple[Schema, list[str]]:
    """Infer a schema from a table's first batch, and return it with any warnings.

    `is_one_of_many` says that the table is one of several files, so that it is a single bag if it
    has no column of ids. `external_targets` names the targets in a separate table of targets.
    Columns with those names are kept out of the features.
    """
    if (sample := _first_batch(source)) is None:
        raise InputError(f"{source.display_name} has no rows. Give a row per point.")
    schema = _assign_named_roles(source, options, is_one_of_many)
    table = as_points(source, schema, options.decimal, "")
    sample = (schema.where and _first_batch(table)) or sample
    parser = CellParser(table, sample, options.decimal)
    head = sample.head(_SAMPLE_ROWS)
    taken = _columns_with_roles(table, schema)
    unassigned = [name for name in table.columns if name not in taken]
    features = _select_features(table, options, unassigned, external_targets)
    leaked_targets = [name for name in table.lookup.matching(*external_targets) if name in features]
    leaked_targets = [name for name in leaked_targets if name not in options.features]
    features = [name for name in features if name not in leaked_targets]
    forced = set(table.lookup.matching(*options.categorical))
    text = {name for name in features if name in forced or parser.kind(sample, name) == "text"}
    asked = {*forced, *map(table.lookup.find, options.features)}
    dates = [name for name in features if name in text - asked and holds_dates(parser, head, name)]
    features = [name for name in features if name not in dates]
    if not features:
        raise InputError(
            f"{table.display_name} has no column left to describe the points: its columns are "
            f"{listing(source.columns)}. Check --features and --ignore."
        )
    numeric = tuple(name for name in features if name not in text)
    used = {*features, *leaked_targets}
    unused = [name for name in unassigned if name not in used]
    row_indices = index_columns(unused)
    groupings = (
        name
        for name in unused
        if name not in row_indices and _is_grouping_column(parser, head, name)
    )
    extras = list(islice(groupings, limits.EXTRA_COLUMNS))
    schema = replace(
        schema,
        numeric=numeric,
        categorical=tuple(name for name in features if name in text),
        extras=tuple(extras),
        ignored=(*(name for name in unused if name not in extras), *leaked_targets),
        transforms=resolve_transforms(options, numeric),
        orders=parser.orders(sample, {name: table.lookup.find(name) for name in schema.targets}),
    )
    notes = [
        f"Column {name!r} of the points is not a feature: it is a target."
        for name in leaked_targets
    ]
    if dates:
        role = "" if schema.time else "If one says when a bag happened, name it with --time. "
        notes.append(
            f"These columns hold dates or times, so they are not features: {listing(dates)}. "
            f"{role}To use one as a category, name it with --categorical."
        )
    notes += sample_warnings(table, parser, head, schema, options)
    return schema, notes


def _first_batch(table: SourceTable) -> RowBatch | None:
    return next((batch for batch in table.read(table.columns) if len(batch)), None)


def _assign_named_roles(table: SourceTable, options: ReadOptions, is_one_of_many: bool) -> Schema:
    """Return a schema with only the roles that the options or the format name."""
    bag_from: str | None = options.bag_from
    keys = options.bag_columns or (table.bag or "bag",)
    has_ids = bag_from is None and table.lookup.find(table.bag or keys[0]) is not None
    if options.bag and not has_ids:
        table.lookup.require(keys[0], "--bag")
    if not (has_ids or bag_from or options.window):
        if not (table.is_one_bag or is_one_of_many):
            raise InputError(
                f"{table.display_name} has no column named 'bag'. Name the column of ids with "
                f"--bag ({listing(table.columns, 8)}), or give --bag-from file "
                "if it is all one bag."
            )
        bag_from = "file"
    bag, keys = keys[0], keys if has_ids and (options.window or len(keys) > 1) else ()
    if keys or options.window:
        bag = "bag_id" if table.lookup.find("bag") else "bag"
    if options.weight:
        table.lookup.require(options.weight, "--weight")
    covariates = options.covariate or table.covariates
    targets = options.target or table.targets
    if options.targets is not None:
        covariates, targets = tuple(name for name in covariates if table.lookup.find(name)), ()
    return Schema(
        bag=bag,
        keys=keys,
        window=str(options.window) if options.window else None,
        where=options.where,
        weight=options.weight or table.weight,
        targets=targets,
        covariates=covariates,
        width=len(table.unnamed),
        arrays={key: name for key in ARRAY_OPTIONS if (name := getattr(options, key))},
        aggregate=options.aggregate,
        missing=options.missing or "error",
        missing_code=options.missing_code,
        bag_from=bag_from,
        no_header=options.no_header,
    ).with_options(options)


def _columns_with_roles(table: SourceTable, schema: Schema) -> set[str]:
    """Return the columns that already have a role, and refuse a column that has two."""
    roles = [(schema.bag, "--bag"), (schema.weight, "--weight")]
    roles += [(name, "--target") for name in schema.targets]
    roles += [(name, "--covariate") for name in schema.covariates]
    taken: dict[str, str] = {}
    for name, role in roles:
        column = None if name is None else table.lookup.find(name)
        if column is not None and taken.setdefault(column, role) != role:
            raise InputError(
                f"Column {column!r} is given as both {taken[column]} and {role}. Choose one."
            )
    design = filter(None, map(table.lookup.find, schema.design))
    return {*taken, *design, *table.targets, *table.covariates, table.bag or "", table.weight or ""}


def _select_features(
    table: SourceTable, options: ReadOptions, unassigned: list[str], external_targets: Sequence[str]
) -> list[str]:
    anywhere = ColumnLookup(
        [
            *table.columns,
            *external_targets,
            *options.covariate,
            *filter(None, [options.group, options.bag_weight, options.time]),
        ],
        table.display_name,
    )
    for key in ("features", "ignore", "categorical"):
        for pattern in getattr(options, key):
            if not (table.lookup if key == "features" else anywhere).matching(pattern):
                raise InputError(
                    f"{flag(key)} {pattern!r} matches no column of {table.display_name}. "
                    f"{suggestion(pattern, table.columns)}"
                )
    named_in_full = {table.lookup.find(name) for name in (*options.features, *options.categorical)}
    chosen = set(table.lookup.matching(*options.features) if options.features else unassigned)
    chosen -= set(table.non_features) - named_in_full
    chosen -= set(table.lookup.matching(*options.ignore))
    return [name for name in unassigned if name in chosen]


def resolve_transforms(options: ReadOptions, numeric: Iterable[str]) -> dict[str, str]:
    """Return the rule for each transformed column. The last pattern that matches decides."""
    numeric = list(numeric)
    names = ColumnLookup(numeric, "the points")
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


def _is_grouping_column(parser: CellParser, sample: RowBatch, name: str) -> bool:
    """Return whether a column sorts rows into groups, unlike a row id or a measurement."""
    try:
        texts = parser.categories(sample, name)[1]
    except InputError:
        return False
    if len(texts) > FEW_ROWS and any(re.fullmatch(r"-?\d*\.\d+(e.*)?", text) for text in texts):
        return False
    return len(texts) <= max(FEW_ROWS, len(sample) // 2)
