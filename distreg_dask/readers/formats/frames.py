"""Frames in memory: pandas, Polars, Dask and Arrow, recognised by what they can do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from distreg_dask.errors import InputError
from distreg_dask.readers import limits
from distreg_dask.readers.formats.request import Request
from distreg_dask.readers.table import Batch, SourceTable, column_names, index_columns


def open_frame(request: Request) -> SourceTable:
    """A frame as a table. A Dask frame is computed one partition at a time."""
    frame = request.source.content
    lazy = hasattr(frame, "npartitions")
    first = to_arrow(frame.head(0, compute=True) if lazy else frame, labels=request.of_targets)
    names = column_names(first.column_names)

    def read(columns: Sequence[str]) -> Iterator[Batch]:
        pieces = (
            (to_arrow(part.compute(), labels=request.of_targets) for part in frame.partitions)
            if lazy
            else [first]
        )
        step = limits.batch_rows(len(names))
        return numbered(
            (batch for piece in pieces for batch in piece.combine_chunks().to_batches(step)),
            first=0,
        )

    return SourceTable(request.label, names, read, aside=index_columns(names))


def numbered(batches: Iterable[Any], first: int = 1) -> Iterator[Batch]:
    """Arrow's record batches, with their rows numbered from `first`."""
    for batch in batches:
        columns = dict(zip(column_names(batch.schema.names), batch.columns, strict=True))
        yield Batch(columns, range(first, first + len(batch)))
        first += len(batch)


def to_arrow(frame: Any, *, index: bool = True, labels: bool = False) -> Any:
    """Any frame, or a mapping of columns, as an Arrow table.

    A named pandas index becomes a column if `index`, and one without a name does if `labels`.
    """
    if hasattr(frame, "collect"):
        frame = frame.collect()
    if hasattr(frame, "iloc"):
        return _from_pandas(
            frame if frame.ndim == 2 else frame.to_frame(frame.name or "y"), index, labels
        )
    if isinstance(frame, Mapping):
        try:
            return pa.table({str(name): _column(values) for name, values in frame.items()})
        except (pa.ArrowException, TypeError):
            raise InputError("A mapping must hold a column per name, all of one length.") from None
    if hasattr(frame, "__arrow_c_stream__"):
        return pa.table(frame)
    raise InputError(
        f"A {type(frame).__name__} is not a table. Give a path, a frame or Bags; "
        "Bags.from_arrays makes Bags from arrays."
    )


def _from_pandas(frame: Any, index: bool, labels: bool) -> Any:
    names = [str(name) for name in frame.columns]
    arrays = [_column(column) for _, column in frame.items()]
    for level, name in enumerate(frame.index.names if index else ()):
        values = frame.index.get_level_values(level)
        is_range = hasattr(values, "step")
        if str(name) not in names and (name is not None or (labels and not is_range)):
            names.append(f"__index_level_{level}__" if name is None else str(name))
            arrays.append(_column(values))
    return pa.Table.from_arrays(arrays, names=names)


def _column(values: Any) -> Any:
    """A column that mixes numbers and words goes as text, so that the odd cell is reported."""
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return pa.array([None if value is None else str(value) for value in values], pa.string())
