"""Tables of events and of their labels, filtered, with their times read and a column of ids."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError, listing
from distreg_dask.readers.cell_parser import CellParser
from distreg_dask.readers.events.cells import BatchCells, first_row
from distreg_dask.readers.events.filters import RowFilter
from distreg_dask.readers.events.ids import join_ids
from distreg_dask.readers.events.times import as_iso, has_local_offsets, holds_dates
from distreg_dask.readers.events.windows import Window
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.definition import SECONDS_INTO_WINDOW, Schema
from distreg_dask.readers.schema.input_warnings import FEW_ROWS
from distreg_dask.readers.table import RowBatch, SourceTable


def as_points(
    table: SourceTable, schema: Schema, decimal: str | None, source_id: str | None
) -> SourceTable:
    """Apply a schema's filter, time and composite id to a table, if it has any of those.

    `source_id` is the id of a bag that is named after the source. It is None for a table of
    targets, whose times must be the very starts of any windows.
    """
    find, require = table.lookup.find, table.lookup.require
    time = schema.time and (require(schema.time, "--time") if schema.window else find(schema.time))
    if not (schema.where or schema.id_parts or time):
        return table
    keys = tuple(require(name, "a part of the bags' ids") for name in schema.keys)
    bag = "/".join(schema.id_parts)
    while bag in table.columns:
        bag += "_"
    reader = _EventReader(table, schema, decimal, source_id, keys, time, bag)
    if not bag:
        return replace(table, read=reader.read)
    return replace(
        table,
        columns=(*table.columns, bag),
        read=reader.read,
        bag=bag,
        non_features=(*table.non_features, *keys),
        has_generated_ids=False,
    )


def with_composite_ids(
    table: SourceTable, options: ReadOptions, schema: Schema
) -> tuple[SourceTable, str | None]:
    """Read a table's times and, if it has the parts of the bags' ids, make those.

    Returns the table, and any column of ids that was made. Parts that have no role are left out.
    """
    parts, rules = _id_parts(table, options, schema), replace(schema, where=None, bag_from=None)
    if not parts:
        return as_points(table, replace(rules, keys=(), window=None), None, None), None
    keys, time = (parts[:-1], parts[-1]) if schema.window else (parts, schema.time)
    made = as_points(table, replace(rules, keys=keys, time=time), None, None)
    with_roles = table.lookup.matching(*schema.covariates, *options.covariate, schema.group or "")
    columns = tuple(name for name in made.columns if name not in parts or name in with_roles)
    return replace(made, columns=columns), made.bag


def _id_parts(table: SourceTable, options: ReadOptions, schema: Schema) -> tuple[str, ...]:
    """Return the columns that hold the parts of the ids, or none if one holds the whole ids."""
    given, wanted = options.targets_id_columns, schema.id_parts
    if len(given) == len(wanted):
        return tuple(table.lookup.require(name, "--targets-id") for name in given)
    if len(given) > 1:
        raise InputError(
            f"--targets-id names {len(given)} columns, and the bags' ids are made of "
            f"{listing(wanted or [schema.bag])}. Name a column for each of those, in that order."
        )
    found = [table.lookup.find(name) for name in wanted]
    if given or (not all(found) and table.lookup.find(schema.bag)):
        return ()
    if schema.window and found[-1] is None:
        if (sample := next(filter(len, table.read(table.columns)), None)) is None:
            return ()
        dates = columns_of_dates(table, CellParser(table, sample), sample)
        found[-1] = dates[0] if len(dates) == 1 else None
    role = "a part of the bags' ids; if they have other names here, give each with --targets-id"
    pairs = zip(found, wanted, strict=True)
    return tuple(column or table.lookup.require(name, role) for column, name in pairs)


def columns_of_dates(table: SourceTable, parser: CellParser, batch: RowBatch) -> list[str]:
    """Return the columns of a table of targets that hold dates."""
    dates = []
    for name in table.columns:
        with suppress(InputError):
            dates += [name] * holds_dates(parser, batch.head(FEW_ROWS, name), name)
    return dates


@dataclass(frozen=True)
class _EventReader:
    """`keys` and `time` are the table's own columns, and `bag` is any new column of ids."""

    table: SourceTable
    schema: Schema
    decimal: str | None
    source_id: str | None
    keys: tuple[str, ...]
    time: str | None
    bag: str

    def read(self, columns: Sequence[str]) -> Iterator[RowBatch]:
        table, parser = self.table, None
        row_filter = RowFilter(self.schema.where or "true")
        tested = {name: table.lookup.require(name, "--where") for name in row_filter.columns}
        needed = [*columns, *self.keys, self.time, *tested.values()]
        for batch in table.read([name for name in dict.fromkeys(needed) if name in table.columns]):
            if not len(batch):
                continue
            parser = parser or CellParser(table, batch, self.decimal)
            cells = BatchCells(table, parser, batch, self.schema.clock, tested)
            keeps = row_filter.keeps(cells, len(batch))
            kept = batch if keeps.all() else batch.where(keeps)
            made = self._made_columns(replace(cells, batch=kept)) if len(kept) else {}
            yield replace(kept, columns={**kept.columns, **made}, filtered=len(batch) - len(kept))

    def _made_columns(self, cells: BatchCells) -> dict[str, pa.Array]:
        made, parts = {}, [cells.id_part(name) for name in self.keys]
        if self.schema.bag_from and self.source_id is not None:
            parts.append((np.zeros(len(cells.batch), np.int64), [self.source_id]))
        if self.time:
            times = cells.times(self.time)
            if self.schema.window:
                window = Window.parse(self.schema.window)
                exact, times = times, self._window_starts(cells, self.time, times, window)
                made[SECONDS_INTO_WINDOW] = pa.array((exact - times).astype(np.float32))
                starts, codes = np.unique(times, return_inverse=True)
                parts.append((codes, window.names(starts)))
            made[self.time] = pa.array(times)
        if self.bag:
            codes, ids = join_ids(parts)
            made[self.bag] = pa.array(ids, pa.large_string()).take(codes)
        return made

    def _window_starts(self, cells: BatchCells, name: str, times: Array, window: Window) -> Array:
        if (row := first_row(np.isnan(times))) is not None:
            advice = f', or leave such rows out with --where "`{name}` is not null"'
            raise InputError(
                f"{cells.locate(row, name)}: the time is missing, so the row is in no window. "
                f"Fill it in{'' if self.source_id is None else advice}."
            )
        starts, zone = window.start(times), self.schema.time_zone
        if self.source_id is None and (row := first_row(starts != times)) is not None:
            raise InputError(
                f"{cells.locate(row, name)}: {as_iso(times[row])} in {zone or 'UTC'} is not the "
                f"start of a window of {window}. Give each label the start of its window, such "
                f"as {as_iso(starts[row])}."
            )
        if zone is None and has_local_offsets(cells.parser.column(cells.batch, name)):
            note = (
                f"The times in {name!r} have a zone of their own, and the windows are cut in UTC. "
                "To cut them on a local clock, start the study with --time-zone."
            )
            self.table.notes.extend({note} - {*self.table.notes})
        return starts
