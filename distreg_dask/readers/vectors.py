"""Reading a column of equally long lists, such as ``emb``, as the columns ``emb_1``, ``emb_2``…"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distreg_dask.errors import InputError, counted
from distreg_dask.readers import limits
from distreg_dask.readers.cell_parser import decode_column
from distreg_dask.readers.column_lookup import ColumnLookup, fold_name
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.table import (
    Column,
    Portion,
    RowBatch,
    SourceTable,
    column_names,
    feature_lookup,
    refuse_repeated,
)

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


@dataclass(frozen=True)
class VectorPortion:
    """A format's `own` portion, with the `widths` that the whole table's first rows gave."""

    own: Portion
    widths: Mapping[str, int]

    @property
    def rows(self) -> int:
        """About how many rows it has."""
        return self.own.rows

    @property
    def has_whole_bags(self) -> bool:
        """Whether no other portion has rows of its bags."""
        return self.own.has_whole_bags


def list_columns(schema: Any) -> tuple[str, ...]:
    """Return the names of the columns of an Arrow schema that hold lists of single values."""
    places = [place for place, kind in enumerate(schema.types) if _is_flat_list(kind)]
    names = column_names(schema.names) if places else ()
    return tuple(names[place] for place in places)


def vector_widths(
    table: SourceTable, options: ReadOptions, schema: Schema | None
) -> dict[str, int]:
    """Return the length of the lists in each column that is to be read as a vector.

    A column that is left out stays whole, so that its lists may have any lengths.
    """
    widths = {}
    for name in table.lists:
        if table.lookup.find(f"{name}_1"):
            continue
        if schema is not None:
            widths[name] = _known_width(name, schema)
            is_ignored = name in table.lookup.matching(*options.ignore)
            if is_ignored and widths[name] and feature_lookup(schema.features).matching(name):
                raise InputError(
                    f"--ignore contradicts the study: its features include the vector {name!r}. "
                    "Leave the option out, or start a new study."
                )
        elif name not in table.lookup.matching(*options.ignore):
            width = _first_width(table, name)
            elements = _element_names(name, min(width, limits.COLUMNS))
            named = (*options.features, *options.target, *options.covariate)
            if not options.features or ColumnLookup([name, *elements], "").matching(*named):
                limits.check_columns(table.display_name, width)
                widths[name] = width
    return {name: width for name, width in widths.items() if width}


def with_vectors(table: SourceTable, widths: Mapping[str, int]) -> SourceTable:
    """Replace each column in `widths` by a column for each place in its lists."""
    if not widths:
        return table
    vectors = {name: _element_names(name, width) for name, width in widths.items()}
    owners = {element: name for name, elements in vectors.items() for element in elements}
    refuse_repeated(table.display_name, [*table.columns, *owners])
    names = tuple(element for name in table.columns for element in vectors.get(name, [name]))
    step = limits.batch_rows(len(names))

    def read(columns: Sequence[str]) -> Iterator[RowBatch]:
        stored = list(dict.fromkeys(owners.get(name, name) for name in columns))
        for whole in table.read(stored):
            for start in range(0, len(whole), step):
                rows = slice(start, start + step)
                batch = RowBatch({n: whole.columns[n][rows] for n in stored}, whole.rows[rows])
                cells, native = dict(batch.columns), set(whole.native_numbers)
                for name in vectors.keys() & stored:
                    elements = _elements(table, batch, name, widths[name])
                    cells.update(zip(vectors[name], elements, strict=True))
                    native.update(vectors[name] if name in native else ())
                    del cells[name]
                yield RowBatch(cells, batch.rows, frozenset(native))

    def split(rows: int) -> list[VectorPortion]:
        return [VectorPortion(own, widths) for own in table.split(rows)] if table.split else []

    return replace(table, columns=names, read=read, split=table.split and split, vectors=vectors)


def _is_flat_list(kind: Any) -> bool:
    kind = kind.storage_type if isinstance(kind, pa.FixedShapeTensorType) else kind
    return isinstance(kind, _LISTS) and not pa.types.is_nested(kind.value_type)


def _as_lists(column: Column) -> Column | None:
    return getattr(column, "storage", column) if _is_flat_list(column.type) else None


def _element_names(name: str, width: int) -> tuple[str, ...]:
    return tuple(f"{name}_{place + 1}" for place in range(width))


def _known_width(name: str, schema: Schema) -> int:
    """Return the last place in a vector for which the study has a column, or 0."""
    known = {*map(fold_name, (*schema.features, *schema.fields, *schema.extras, *schema.ignored))}
    if (name := fold_name(name)) in known:
        return 0
    places = (column.removeprefix(f"{name} ") for column in known if column.startswith(f"{name} "))
    return max((int(place) for place in places if place.isdecimal()), default=0)


def _first_width(table: SourceTable, name: str) -> int:
    for batch in table.read([name]):
        if (lists := _as_lists(batch.columns[name])) is not None:
            lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
            if lengths.any():
                return int(lengths[lengths > 0][0])
        elif batch.columns[name].null_count < len(batch):
            break
    return 0


def _elements(table: SourceTable, batch: RowBatch, name: str, width: int) -> list[Column]:
    """Return a column for each place in some lists. A missing list is missing in all of them."""
    column = batch.columns[name]
    given = column.is_valid().to_numpy(zero_copy_only=False)
    if not given.any():
        return [pa.nulls(len(batch), pa.float32())] * width
    if (lists := _as_lists(column)) is None:
        raise InputError(
            f"{table.locate(batch, int(given.argmax()), name)}: this or a later cell is not a "
            f"plain list of {counted(width, 'value')}. Correct it."
        )
    lengths = pc.list_value_length(lists).fill_null(width).to_numpy()
    if (lengths != width).any():
        row = int(np.argmax(lengths != width))
        raise InputError(
            f"{table.locate(batch, row, name)}: the list has {counted(int(lengths[row]), 'value')}"
            f", and others have {width:,}. Give every point a list of the same length, or leave "
            "the column out with --ignore when it is first added."
        )
    values, starts = decode_column(lists.flatten()), (np.cumsum(given) - 1) * width
    mask = None if given.all() else ~given
    return [values.take(pa.array(starts + place, mask=mask)) for place in range(width)]
