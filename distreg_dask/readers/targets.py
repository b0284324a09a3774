"""Tables with a row per bag: targets, covariates, and whatever else describes a bag."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.readers import limits
from distreg_dask.readers.cells import Cells, decoded
from distreg_dask.readers.formats import open_table
from distreg_dask.readers.names import Names
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.schema.input_warnings import FEW_ROWS, doubtful_target, is_split
from distreg_dask.readers.sources import Source, as_partitioned, expand, split_name
from distreg_dask.readers.table import Batch, SourceTable


@dataclass(frozen=True)
class TargetTable:
    """The m rows of a table of targets that belong to bags.

    Attributes
    ----------
    ids : (m,) str objects, as the bags spell them
    targets, covariates : the names of the fields with those roles
    fields : every column but the ids: (m,) float64 with NaN, or str objects with "", for empty
    unmatched : the ids of the rows that belong to no bag
    kinds : "number" or "text", for each target and covariate that has a value
    notes : warnings for the user
    """

    ids: Array
    targets: tuple[str, ...]
    covariates: tuple[str, ...]
    fields: Mapping[str, Array]
    unmatched: tuple[str, ...] = ()
    kinds: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def extend(self, schema: Schema) -> Schema:
        """The schema with this table's targets and covariates added to its own."""
        return replace(
            schema,
            targets=tuple(dict.fromkeys(schema.targets + self.targets)),
            covariates=tuple(dict.fromkeys(schema.covariates + self.covariates)),
            kinds={**self.kinds, **schema.kinds},
        )


def read_targets(
    options: ReadOptions, schema: Schema | None, bag_ids: Iterable[str]
) -> TargetTable:
    """Read ``options.targets`` and match its rows to the bags with these ids."""
    schema = schema or Schema(bag=options.bag or "bag")
    with _opened(options, schema) as table:
        batch = _whole(table)
    # --decimal describes the points, and this table may have been saved by someone else.
    cells = Cells(table, batch, tie_break=options.decimal)
    bags = _Matcher(bag_ids, schema)
    id_column = _id_column(table, cells, batch, options, schema, bags)
    written = cells.ids(batch, id_column)
    resolved = [bags.resolve(text) for text in written]
    _check_ids(table, batch, id_column, written, resolved)
    unmatched = tuple(text for text, bag in zip(written, resolved, strict=True) if bag is None)
    if unmatched and options.unmatched == "error":
        raise InputError(
            f"{table.place(batch, resolved.index(None), id_column)}: there is no bag "
            f"{unmatched[0]!r:.60} ({counted(len(unmatched), 'such id')} in all). "
            f"{bags.hint(unmatched[0])} Or pass over them with --unmatched skip."
        )
    matched = np.array([bag is not None for bag in resolved])

    splits = [name for name in table.columns if name != id_column and _splits(cells, batch, name)]
    targets, covariates = _roles(table, options, schema, id_column, splits)
    names = {column: name for name, column in (targets | covariates).items()}
    forced = table.names.matching(*options.categorical)
    fields, kinds = dict[str, Array](), dict[str, str]()
    for column in table.columns:
        if name := names.get(column):
            kind = schema.kinds.get(name) or (
                "text" if column in forced else cells.kind(batch, column)
            )
            fields[name] = _values(table, cells, batch, column, kind)[matched]
            kinds |= {name: kind} if kind else {}
        elif column != id_column and (values := _other(table, cells, batch, column)) is not None:
            fields[column] = values[matched]
    if (options.missing or schema.missing) != "impute":
        for name, column in covariates.items():
            _check_covariate(table, batch.where(matched), column, fields[name])
    ids = np.array([bag for bag in resolved if bag is not None], object)
    doubts = [note for name in targets for note in doubtful_target(name, fields[name])]
    if leaks := Names(schema.features, "the study").matching(*targets):
        doubts.append(
            f"The points have a feature named like a target: {listing(leaks)}. If it is the "
            "target, scores will be too good: start a new study with --ignore."
        )
    notes = tuple(dict.fromkeys(table.notes + doubts))
    return TargetTable(ids, tuple(targets), tuple(covariates), fields, unmatched, kinds, notes)


def targets_source(options: ReadOptions) -> Source | None:
    """The one file or frame that ``options.targets`` stands for."""
    if options.targets is None:
        return None
    sources = expand([options.targets])
    if len(sources) > 1:
        if whole := as_partitioned(sources):
            return whole
        names = listing(source.label for source in sources)
        raise InputError(f"--targets matches {names}. Give one table, with a row per bag.")
    return sources[0]


def target_names(options: ReadOptions) -> tuple[str, ...]:
    """The columns that the table of targets may bring as targets, from its header alone."""
    if options.targets is None:
        return ()
    if options.target:
        return options.target
    with _opened(options, Schema(bag=options.bag or "bag")) as table:
        others = table.names.matching(*options.covariate, *filter(None, [options.targets_id]))
        return tuple(name for name in table.columns if name not in (*others, *table.aside))


class _Matcher:
    """Finds the bag that an id stands for. A bag made from a file also answers to its path."""

    def __init__(self, bag_ids: Iterable[str], schema: Schema) -> None:
        self._ids = dict.fromkeys(bag_ids)
        self._by_folder = schema.bag_from == "folder"
        self._by_path = schema.bag_from is not None

    def resolve(self, text: str) -> str | None:
        """The bag's own id, or None."""
        if text in self._ids:
            return text
        if not self._by_path:
            return None
        folders = text.replace("\\", "/").rstrip("/").split("/")
        spellings = folders[:-3:-1] if self._by_folder else [split_name(text)[0]]
        return next((spelling for spelling in spellings if spelling in self._ids), None)

    def hint(self, text: str) -> str:
        """A sentence on what an unknown id may have been meant to be."""

        def loosely(spelling: str) -> str:
            return spelling.casefold().removesuffix(".0").lstrip("0")

        if alike := [bag for bag in self._ids if loosely(bag) == loosely(text)]:
            return f"Ids are text, and must be written as in the points: {listing(alike)}."
        return f"The bags are {listing(self._ids, 3)}." if self._ids else "Add the points first."


@contextmanager
def _opened(options: ReadOptions, schema: Schema) -> Iterator[SourceTable]:
    """The table. The options that say how the points' files are laid out do not apply to it."""
    source = targets_source(options)
    if source is None:
        raise InputError("There is no table of targets to read. Name one with --targets.")
    own = ReadOptions(
        bag=options.targets_id or schema.bag,
        targets_id=options.targets_id,
        target=options.target or schema.targets,
        encoding=options.encoding,
        sheet=options.targets_sheet,
    )
    with open_table(source, own, None, of_targets=True) as table:
        yield table


def _whole(table: SourceTable) -> Batch:
    batches, cells = [], 0
    for batch in table.read(table.columns):
        batches.append(batch)
        cells += len(batch) * len(table.columns)
        if cells > limits.TARGET_CELLS:
            raise InputError(
                f"{table.label} has more than the limit of {limits.TARGET_CELLS:,} cells for a "
                "table of targets. Give a row per bag, and only the columns that are needed."
            )
    if not cells:
        raise InputError(f"{table.label} has no rows. Give a row per bag.")
    if len(batches) == 1:
        return batches[0]
    columns = {}
    for name in table.columns:
        pieces = [decoded(batch.columns[name]) for batch in batches]
        if len({piece.type for piece in pieces}) > 1:
            pieces = [piece.cast(pa.large_string()) for piece in pieces]
        columns[name] = pa.concat_arrays(pieces)
    stored = frozenset(name for batch in batches for name in batch.stored)
    return Batch(columns, np.concatenate([batch.rows for batch in batches]), stored)


def _id_column(
    table: SourceTable,
    cells: Cells,
    batch: Batch,
    options: ReadOptions,
    schema: Schema,
    bags: _Matcher,
) -> str:
    if options.targets_id:
        return table.names.require(options.targets_id, "--targets-id")
    if column := table.names.find(schema.bag):
        return column
    with_roles = table.names.matching(*options.target, *options.covariate, *schema.fields)
    candidates = []
    for column in table.columns:
        with suppress(InputError):
            texts = [] if column in with_roles else cells.ids(batch, column)
            if 2 * len(set(texts)) > len(texts) and any(map(bags.resolve, texts)):
                candidates.append(column)
    if len(candidates) != 1:
        raise InputError(
            f"{table.label} has no column {schema.bag!r}, and {len(candidates) or 'none'} of its "
            f"columns could hold the bags' ids. Choose from {listing(candidates or table.columns)} "
            "with --targets-id."
        )
    if bags.resolve(candidates[0]) is not None:
        raise InputError(
            f"{table.label} seems to have no header: it starts with the bag {candidates[0]!r}. "
            "Add one, or call the columns c1, c2 and so on, as in --targets-id c1."
        )
    return candidates[0]


def _check_ids(
    table: SourceTable, batch: Batch, column: str, written: list[str], resolved: list[str | None]
) -> None:
    first_rows: dict[str, int] = {}
    for row, (text, bag) in enumerate(zip(written, resolved, strict=True)):
        if not text:
            raise InputError(f"{table.place(batch, row, column)}: the id is empty. Fill it in.")
        if (first := first_rows.setdefault(bag or text, row)) != row:
            raise InputError(
                f"{table.place(batch, row, column)}: the id {text!r:.60} is repeated from row "
                f"{batch.rows[first]}. Give one row per bag."
            )


def _roles(
    table: SourceTable, options: ReadOptions, schema: Schema, id_column: str, splits: list[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The table's column for each target and covariate, under the study's spelling of its name."""
    known = Names(schema.fields, "the study")

    def found(names: Iterable[str]) -> dict[str, str]:
        pairs = ((known.find(name) or name, table.names.find(name)) for name in names)
        return {name: column for name, column in pairs if column and column != id_column}

    for name in options.target:
        table.names.require(name, "--target")
    for name in options.covariate:
        if known.find(name) is None:
            table.names.require(name, "--covariate, which the points do not have either")
    covariates = found([*schema.covariates, *options.covariate])
    taken = {*covariates.values(), *table.aside, *table.names.matching(*options.ignore)}
    targets = found(options.target) or found(schema.targets)
    if not targets and not options.target:
        targets = found(name for name in table.columns if name not in taken and name not in splits)
        table.notes.extend(
            f"{table.label}: column {name!r} is kept for `evaluate --split`. If it is a target, "
            "name it with --target."
            for name in splits
            if name not in taken
        )
        if targets and schema.targets:
            table.notes.append(
                f"{table.label} has none of the study's targets, so it adds {listing(targets)} "
                "to them. A column named with --ignore is kept only to group or split by."
            )
    if both := targets.keys() & {*covariates, *schema.covariates} | covariates.keys() & {
        *schema.targets
    }:
        raise InputError(f"{listing(sorted(both))} cannot be both a target and a covariate.")
    if not set(table.columns) - {id_column, *table.aside}:
        raise InputError(f"{table.label} has no column beside its ids. Add a column of targets.")
    return targets, covariates


def _splits(cells: Cells, batch: Batch, column: str) -> bool:
    with suppress(InputError):
        first = cells.labels(batch.head(FEW_ROWS), column)[1]  # They rule out most, cheaply.
        if is_split(column, first) or not any(first):
            return is_split(column, cells.labels(batch, column)[1])
    return False


def _values(table: SourceTable, cells: Cells, batch: Batch, column: str, kind: str | None) -> Array:
    if kind == "text":
        codes, texts = cells.labels(batch, column)
        labels: Array = np.array(texts, object)[codes]
        return labels
    numbers = cells.numbers(batch, column).astype(np.float64)
    if np.isinf(numbers).any():
        place = table.place(batch, int(np.isinf(numbers).argmax()), column)
        raise InputError(f"{place}: the number is infinite. Correct it or empty it.")
    return numbers


def _other(table: SourceTable, cells: Cells, batch: Batch, column: str) -> Array | None:
    """A column with no role, as numbers or else as text. It is never a reason to stop."""
    with suppress(InputError):
        return _values(table, cells, batch, column, cells.kind(batch, column))
    with suppress(InputError):
        return _values(table, cells, batch, column, "text")
    return None


def _check_covariate(table: SourceTable, batch: Batch, column: str, values: Array) -> None:
    if values.dtype != object and (gaps := np.isnan(values)).any():
        raise InputError(
            f"{table.place(batch, int(gaps.argmax()), column)}: a covariate is missing "
            f"({counted(int(gaps.sum()), 'missing value')} in all). Fill them in, or give "
            "--missing impute to use the column's mean."
        )
