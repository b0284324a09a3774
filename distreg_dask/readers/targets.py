"""Reading tables that have a row per bag: targets, covariates and other columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate, chain, compress
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.readers import limits
from distreg_dask.readers.cell_parser import CellParser, decode_column
from distreg_dask.readers.column_lookup import ColumnLookup
from distreg_dask.readers.formats import open_table
from distreg_dask.readers.missing_codes import blank_coded_texts
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.schema.event_tables import columns_of_dates, with_composite_ids
from distreg_dask.readers.schema.input_warnings import (
    FEW_ROWS,
    field_warnings,
    is_split,
    target_warnings,
)
from distreg_dask.readers.schema.paths import (
    count_shared_folders,
    ids_in_path,
    leads_to,
    may_lead_to,
)
from distreg_dask.readers.schema.spelling import as_arrow_prints, without_padding
from distreg_dask.readers.sources import Source, as_partitioned, expand
from distreg_dask.readers.table import RowBatch, SourceTable

FilesByBag: TypeAlias = Callable[[], Mapping[str, Sequence[str]]]


@dataclass(frozen=True)
class TargetTable:
    """The m rows of a table of targets whose ids match bags.

    Attributes
    ----------
    ids : (m,) array of str
        The ids, as the bags spell them.
    targets, covariates : tuple of str
        The names of the fields with those roles.
    fields : mapping of str to (m,) array
        Every column but the ids. Numbers are float64, with NaN for an empty cell. Text is str
        objects, with "" for an empty cell.
    unmatched : tuple of str
        The ids of the rows that match no bag.
    kinds : mapping
        "number" or "text", for each target and covariate that has a value.
    notes : tuple of str
        Warnings for the user.
    orders : mapping
        The classes of each target that is an ordered category, in their order.
    former : tuple of str
        The ids of the rows whose bags have been removed.

    Examples
    --------
    >>> table = read_targets(ReadOptions(targets={"bag": ["a"], "y": [1.5]}), None, ["a"])
    >>> table.extend(Schema()).targets
    ('y',)
    """

    ids: Array
    targets: tuple[str, ...]
    covariates: tuple[str, ...]
    fields: Mapping[str, Array]
    unmatched: tuple[str, ...] = ()
    kinds: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    orders: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    former: tuple[str, ...] = ()

    def extend(self, schema: Schema) -> Schema:
        """Return the schema with this table's targets and covariates added to its own."""
        return replace(
            schema,
            targets=tuple(dict.fromkeys(schema.targets + self.targets)),
            covariates=tuple(dict.fromkeys(schema.covariates + self.covariates)),
            kinds={**self.kinds, **schema.kinds},
            orders={**schema.orders, **self.orders},
        )


def read_targets(
    options: ReadOptions,
    schema: Schema | None,
    bag_ids: Iterable[str],
    was_bag: Callable[[Array], Array] | None = None,
    files_by_bag: FilesByBag = dict,
) -> TargetTable:
    """Read the table of targets, and match its rows to bags.

    Parameters
    ----------
    options : ReadOptions
        ``options.targets`` is the table. The other options choose its columns.
    schema : Schema or None
        The roles fixed so far, if there are any.
    bag_ids : iterable of str
        The ids of the bags that rows may refer to.
    was_bag : callable, optional
        Returns the mask of those among some ids that were once bags. Their rows are left out.
    files_by_bag : callable, optional
        Returns the names of the bags' files. A row whose id is a path must lead to one of them.

    Returns
    -------
    TargetTable
        The rows that match a bag, in the table's order.

    Examples
    --------
    >>> options = ReadOptions(targets={"bag": ["a", "z"], "y": [1.5, 2]}, unmatched="skip")
    >>> table = read_targets(options, None, ["a", "b"])
    >>> table.fields["y"].tolist(), table.unmatched
    ([1.5], ('z',))
    """
    schema = (schema or _schema_of(options)).with_options(options)
    with _open_targets(options, schema) as source:
        table, made_ids = with_composite_ids(source, options, schema)
        first, batch = _read_whole_table(table)
    # --decimal describes the points, and this table may have been saved by someone else.
    parser = CellParser(table, batch, fallback_mark=options.decimal)
    matcher = _IdMatcher(bag_ids, schema, files_by_bag)
    id_column = made_ids or _find_id_column(table, parser, batch, options, schema, matcher)
    written = parser.ids(batch, id_column)
    resolved = matcher.resolve_all(written)
    if None in resolved and (short := without_padding(written)):
        pairs = zip(resolved, short, strict=True)
        if (matches := [bag or matcher.resolve(text) for bag, text in pairs]) != resolved:
            resolved = matches
            table.notes.append(
                f"The ids of {table.display_name} are matched without their final zeros."
            )
    _check_ids(table, batch, id_column, written, resolved)
    absent = [text for text, bag in zip(written, resolved, strict=True) if bag is None]
    is_former = (
        was_bag(np.array(absent, object)) if absent and was_bag else np.zeros(len(absent), bool)
    )
    unmatched, former = tuple(compress(absent, ~is_former)), tuple(compress(absent, is_former))
    if unmatched and options.unmatched == "error":
        raise InputError(
            f"{table.locate(batch, list(written).index(unmatched[0]), id_column)}: there is no bag "
            f"{unmatched[0]!r:.60} ({counted(len(unmatched), 'such id')} in all). "
            f"{matcher.hint(unmatched[0])} To leave out such rows, give --unmatched skip."
        )
    matched = np.array([bag is not None for bag in resolved])

    splits = [
        name
        for name in table.columns
        if name != id_column and _is_split_column(parser, batch, name)
    ]
    dates = [] if options.target else columns_of_dates(table, parser, batch)
    targets, covariates = _assign_roles(table, options, schema, id_column, splits, dates)
    names = {column: name for name in schema.design if (column := table.lookup.find(name))}
    names |= {column: name for name, column in (targets | covariates).items()}
    forced = table.lookup.matching(*options.categorical)
    fields, kinds = dict[str, Array](), dict[str, str]()
    codes = options.missing_code or schema.missing_code
    for column in table.columns:
        if name := names.get(column):
            kind = schema.kinds.get(name) or (
                "text" if column in forced else parser.kind(batch, column)
            )
            own_codes = () if name in (schema.group, schema.time) else codes
            fields[name] = _parse_field(table, parser, batch, column, kind, own_codes)[matched]
            kinds |= {name: kind} if kind else {}
        elif (
            column != id_column
            and (values := _parse_other_column(table, parser, batch, column, codes)) is not None
        ):
            fields[column] = values[matched]
    if (options.missing or schema.missing) != "impute":
        of_bags = batch.where(matched) if covariates else batch
        for name, column in covariates.items():
            _check_covariate(table, of_bags, column, fields[name])
    ids = np.array([bag for bag in resolved if bag is not None], object)
    warnings = list(target_warnings({name: fields[name] for name in targets}))
    warnings += [note for name in covariates for note in field_warnings(name, fields[name])]
    if leaked_targets := ColumnLookup(schema.features, "the study").matching(*targets):
        warnings.append(
            f"The points have a feature named like a target: {listing(leaked_targets)}. If it is "
            "the target, scores will be too good: start a new study with --ignore."
        )
    notes = tuple(dict.fromkeys(table.notes + warnings))
    roles, orders = (tuple(targets), tuple(covariates)), parser.orders(first, targets)
    return TargetTable(ids, *roles, fields, unmatched, kinds, notes, orders, former)


def find_targets_source(options: ReadOptions) -> Source | None:
    """Return the one source that ``options.targets`` stands for, or None if it is not given."""
    if options.targets is None:
        return None
    sources = expand([options.targets])
    if len(sources) > 1:
        if whole := as_partitioned(sources):
            return whole
        names = listing(source.display_name for source in sources)
        raise InputError(f"--targets matches {names}. Give one table, with a row per bag.")
    return sources[0]


def read_target_names(options: ReadOptions) -> tuple[str, ...]:
    """Return the columns of the table of targets that may be targets, from its header alone."""
    if options.targets is None:
        return ()
    if options.target:
        return options.target
    with _open_targets(options, _schema_of(options)) as table:
        named = filter(None, [options.group, options.bag_weight, options.time])
        others = table.lookup.matching(*options.covariate, *options.targets_id_columns, *named)
        return tuple(name for name in table.columns if name not in (*others, *table.non_features))


def options_for_points(options: ReadOptions, points: SourceTable) -> ReadOptions:
    """Leave out the patterns of --ignore and --categorical that only the table of targets fits."""
    patterns = (*options.ignore, *options.categorical)
    foreign = [pattern for pattern in patterns if not points.lookup.matching(pattern)]
    if options.targets is None or not foreign:
        return options
    with _open_targets(options, _schema_of(options)) as table:
        theirs = {pattern for pattern in foreign if table.lookup.matching(pattern)}
    return replace(
        options,
        ignore=tuple(pattern for pattern in options.ignore if pattern not in theirs),
        categorical=tuple(pattern for pattern in options.categorical if pattern not in theirs),
    )


def _schema_of(options: ReadOptions) -> Schema:
    """Return what the options alone say of the bags' ids."""
    return Schema(bag=(*options.bag_columns, "bag")[0])


class _IdMatcher:
    """Finds the bag that an id stands for. A bag made from a file also matches the file's path."""

    def __init__(self, bag_ids: Iterable[str], schema: Schema, files_by_bag: FilesByBag) -> None:
        self._ids, self._schema = dict.fromkeys(bag_ids), schema
        self._files_by_bag = cache(files_by_bag)

    def resolve_all(self, texts: Sequence[str]) -> list[str | None]:
        """Resolve some ids. A bag that none leads to may go to a path that is nearly its file's."""
        bags = [self.resolve(text) for text in texts]
        taken = set(bags)
        shared = cache(lambda: count_shared_folders(chain(*self._files_by_bag().values())))
        for row, text in enumerate(texts):
            if bags[row] is None and (bag := self.namesake(text)) and bag not in taken:
                near = (may_lead_to(text, f, bag, self._schema, shared()) for f in self._files(bag))
                bags[row] = bag if any(near) else None
        return bags

    def resolve(self, text: str) -> str | None:
        """Return the id of the bag that `text` stands for, or None."""
        bag = self.namesake(text)
        if bag is None or bag == text or not ("/" in text or "\\" in text):
            return bag
        files = self._files(bag)
        is_there = not files or any(leads_to(text, file, bag, self._schema) for file in files)
        return bag if is_there else None

    def namesake(self, text: str) -> str | None:
        """Return the bag that `text` names, even if it is a path into another folder."""
        if text in self._ids:
            return text
        if self._schema.id_parts or not (self._schema.bag_from or self._schema.path_depth):
            return None
        return next((bag for bag in ids_in_path(text, self._schema) if bag in self._ids), None)

    def _files(self, bag: str) -> list[str]:
        return [name for name in self._files_by_bag().get(bag, ()) if name]

    def hint(self, text: str) -> str:
        """Return a sentence that suggests which bag an unknown id was meant to be."""

        def simplify(spelling: str) -> str:
            return spelling.casefold().removesuffix(".0").lstrip("0")

        if namesake := self.namesake(text):
            return (
                f"The bag {namesake!r} is from another folder: {self._files(namesake)[0]}. If the "
                f"row is meant for it, write the bare name, {namesake!r}, in place of the path."
            )
        if similar := [bag for bag in self._ids if simplify(bag) == simplify(text)]:
            return f"Ids are text, and must be written as in the points: {listing(similar)}."
        return f"The bags are {listing(self._ids, 3)}." if self._ids else "Add the points first."


@contextmanager
def _open_targets(options: ReadOptions, schema: Schema) -> Iterator[SourceTable]:
    """Open the table of targets, without the options that describe only the points' files."""
    source = find_targets_source(options)
    if source is None:
        raise InputError("There is no table of targets to read. Name one with --targets.")
    table_options = ReadOptions(
        bag=(*options.targets_id_columns, *schema.id_parts, schema.bag)[0],
        targets_id=options.targets_id,
        target=options.target or schema.targets,
        encoding=options.encoding,
        sheet=options.targets_sheet,
    )
    with open_table(source, table_options, None, is_target_table=True) as table:
        others = {*table.columns} - {*table.lookup.matching(*filter(None, [schema.time]))}
        yield as_arrow_prints(table, others) if schema.raw_arrays else table


def _read_whole_table(table: SourceTable) -> tuple[RowBatch, RowBatch]:
    """Return the first batch, whose columns have their own types, and all the batches as one."""
    batches = _read_batches(table, limits.TARGET_CELLS // 16)
    if batches is None:
        # A large table is measured by one column, so that one over the limit is never held.
        for rows in accumulate(map(len, table.read(table.columns[:1]))):
            if rows * len(table.columns) > limits.TARGET_CELLS:
                raise InputError(
                    f"{table.display_name} has more than the limit of {limits.TARGET_CELLS:,} "
                    "cells for a table of targets. Give a row per bag, and only the columns that "
                    "are needed."
                )
        batches = list(table.read(table.columns))
    if not any(map(len, batches)):
        raise InputError(f"{table.display_name} has no rows. Give a row per bag.")
    if len(batches) == 1:
        return batches[0], batches[0]
    columns = {}
    for name in table.columns:
        pieces = [decode_column(batch.columns[name]) for batch in batches]
        if len({piece.type for piece in pieces}) > 1:
            pieces = [piece.cast(pa.large_string()) for piece in pieces]
        columns[name] = pa.concat_arrays(pieces)
    stored = frozenset(name for batch in batches for name in batch.native_numbers)
    return batches[0], RowBatch(columns, np.concatenate([batch.rows for batch in batches]), stored)


def _read_batches(table: SourceTable, most_cells: int) -> list[RowBatch] | None:
    """Return all the batches, or None if they have too many cells."""
    batches, cells = [], 0
    for batch in table.read(table.columns):
        batches.append(batch)
        if (cells := cells + len(batch) * len(table.columns)) > most_cells:
            return None
    return batches


def _find_id_column(
    table: SourceTable,
    parser: CellParser,
    batch: RowBatch,
    options: ReadOptions,
    schema: Schema,
    matcher: _IdMatcher,
) -> str:
    """Return the column that --targets-id or the schema names, else the only one with bag ids."""
    if options.targets_id:
        return table.lookup.require(options.targets_id_columns[0], "--targets-id")
    if column := table.lookup.find(schema.bag):
        return column
    with_roles = table.lookup.matching(*options.target, *options.covariate, *schema.fields)
    candidates = []
    for column in table.columns:
        with suppress(InputError):
            texts = [] if column in with_roles else parser.ids(batch, column)
            if 2 * len(set(texts)) > len(texts) and any(map(matcher.namesake, texts)):
                candidates.append(column)
    if len(candidates) != 1:
        raise InputError(
            f"{table.display_name} has no column {schema.bag!r}, and {len(candidates) or 'none'} "
            "of its columns could hold the bags' ids. Choose from "
            f"{listing(candidates or table.columns)} with --targets-id."
        )
    if matcher.namesake(candidates[0]) is not None:
        raise InputError(
            f"{table.display_name} seems to have no header: it starts with the bag "
            f"{candidates[0]!r}. Add one, or call the columns c1, c2 and so on, as in --targets-id "
            "c1."
        )
    return candidates[0]


def _check_ids(
    table: SourceTable, batch: RowBatch, column: str, written: list[str], resolved: list[str | None]
) -> None:
    first_rows: dict[str, int] = {}
    for row, (text, bag) in enumerate(zip(written, resolved, strict=True)):
        if not text:
            raise InputError(f"{table.locate(batch, row, column)}: the id is empty. Fill it in.")
        if (first := first_rows.setdefault(bag or text, row)) != row:
            raise InputError(
                f"{table.locate(batch, row, column)}: the id {text!r:.60} is repeated from row "
                f"{batch.rows[first]}. Give one row per bag."
            )


def _assign_roles(
    table: SourceTable,
    options: ReadOptions,
    schema: Schema,
    id_column: str,
    splits: list[str],
    dates: list[str],
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the targets and the covariates, each as a map from the study's name to a column."""
    known = ColumnLookup(schema.fields, "the study")

    def find_columns(names: Iterable[str]) -> dict[str, str]:
        pairs = ((known.find(name) or name, table.lookup.find(name)) for name in names)
        return {name: column for name, column in pairs if column and column != id_column}

    for name in options.target:
        table.lookup.require(name, "--target")
    for name in options.covariate:
        if known.find(name) is None:
            table.lookup.require(name, "--covariate, which the points do not have either")
    covariates = find_columns([*schema.covariates, *options.covariate])
    taken = {*covariates.values(), *table.non_features, *table.lookup.matching(*options.ignore)}
    design = find_columns(schema.design)
    taken |= {*design.values()}
    targets = find_columns(options.target) or find_columns(schema.targets)
    if not targets and not options.target:
        targets = find_columns(
            name for name in table.columns if name not in (*taken, *splits, *dates)
        )
        table.notes.extend(
            f"{table.display_name}: column {name!r} holds dates, so it is not a target. If it says "
            "when a bag happened, name it with --time."
            for name in dates
            if name not in (*taken, id_column)
        )
        table.notes.extend(
            f"{table.display_name}: column {name!r} is kept for `evaluate --split`. If it is a "
            "target, name it with --target."
            for name in splits
            if name not in taken
        )
        if targets and schema.targets:
            table.notes.append(
                f"{table.display_name} has none of the study's targets, so it adds "
                f"{listing(targets)} to them. A column named with --ignore is kept only to group "
                "or split by."
            )
    if both := targets.keys() & {*covariates, *schema.covariates} | covariates.keys() & {
        *schema.targets
    }:
        raise InputError(f"{listing(sorted(both))} cannot be both a target and a covariate.")
    if both := targets.keys() & design.keys():
        raise InputError(f"{listing(both)} holds groups, weights or times, so it is no target.")
    if not set(table.columns) - {id_column, *table.non_features}:
        raise InputError(
            f"{table.display_name} has no column beside its ids. Add a column of targets."
        )
    return targets, covariates


def _is_split_column(parser: CellParser, batch: RowBatch, column: str) -> bool:
    with suppress(InputError):
        # The first rows are enough to rule out most columns, cheaply.
        first = parser.categories(batch.head(FEW_ROWS, column), column)[1]
        if is_split(column, first) or not any(first):
            return is_split(column, parser.categories(batch, column)[1])
    return False


def _parse_field(
    table: SourceTable,
    parser: CellParser,
    batch: RowBatch,
    column: str,
    kind: str | None,
    missing_codes: Sequence[str],
) -> Array:
    if kind == "text":
        codes, texts = parser.categories(batch, column)
        values: Array = np.array(blank_coded_texts(texts, missing_codes), object)[codes]
        return values
    numbers = parser.numbers(batch, column, missing_codes).astype(np.float64)
    if np.isinf(numbers).any():
        place = table.locate(batch, int(np.isinf(numbers).argmax()), column)
        raise InputError(f"{place}: the number is infinite. Correct it or empty it.")
    return numbers


def _parse_other_column(
    table: SourceTable,
    parser: CellParser,
    batch: RowBatch,
    column: str,
    missing_codes: Sequence[str],
) -> Array | None:
    """Parse a column that has no role as numbers, else as text. Return None if both fail."""
    with suppress(InputError):
        return _parse_field(table, parser, batch, column, parser.kind(batch, column), missing_codes)
    with suppress(InputError):
        return _parse_field(table, parser, batch, column, "text", ())
    return None


def _check_covariate(table: SourceTable, batch: RowBatch, column: str, values: Array) -> None:
    if values.dtype != object and (missing_rows := np.isnan(values)).any():
        raise InputError(
            f"{table.locate(batch, int(missing_rows.argmax()), column)}: a covariate is missing "
            f"({counted(int(missing_rows.sum()), 'missing value')} in all). Fill them in, or give "
            "--missing impute to use the column's mean."
        )
