"""The table with a row per point, which is sorted back into the order of the input on disk."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

import numpy as np

from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.table import Table, grouped
from distreg_dask.pipeline.explain.populations import outputs_of
from distreg_dask.readers import ReadOptions, Schema
from distreg_dask.readers.cell_parser import as_strings
from distreg_dask.readers.formats import open_table
from distreg_dask.readers.formats.matrix import ColumnReader
from distreg_dask.readers.grouping.external_sort import ExternalSorter, SpillFile
from distreg_dask.readers.grouping.numbering import NumberedSource
from distreg_dask.readers.schema.consistency import inherit_options

_TABLE_NUMBERS = 1 << 20  # The numbers in each of the tables that are put in order and written.
_SORTED_BYTES = 32 << 20


def output_columns(model: Model, word: str, values: Array) -> Table:
    """Name the columns of an (any, width) array as ``<target>_<word>``, and then any class."""
    names = ("_".join(filter(None, [t.name, word, name])) for t, name in outputs_of(model.targets))
    return Table(zip(names, values.T, strict=True))


def with_own_names(theirs: Table, ours: Table) -> Table:
    """Join columns. If a user's has the name of one of ours, ours gets an underscore."""
    return Table(theirs | {f"{n}_" if n in theirs else n: column for n, column in ours.items()})


class SortedInfluences:
    """Takes points in any order, and gives them back by their place in the input."""

    def __init__(self, spill_file: SpillFile, width: int) -> None:
        self._sorter, self._counts = ExternalSorter(_SORTED_BYTES, spill_file), Counter[int]()
        self._columns = width + 2
        self._step = max(1, _TABLE_NUMBERS // self._columns)

    @classmethod
    @contextmanager
    def temporary(cls, width: int) -> Iterator[SortedInfluences]:
        """Yield one whose temporary file lasts until the block ends."""
        with closing(SpillFile(_SORTED_BYTES)) as spill_file:
            yield cls(spill_file, width)

    def add(self, places: Array, bags: Array, values: Array) -> None:
        """Add points, each with its place, the number of its bag, and its influences."""
        codes = places // self._step
        self._counts.update(dict(zip(*np.unique(codes, return_counts=True), strict=True)))
        self._sorter.add(codes, {"rows": np.column_stack([places, bags, values])})

    def __iter__(self) -> Iterator[tuple[Array, Array, Array]]:
        """Yield what `add` was given, in order and a bounded stretch at a time."""
        self._sorter.finish()
        for code, count in sorted(self._counts.items()):
            rows = np.empty((count, self._columns))
            self._sorter.take(np.array([code]), np.array([count]), {"rows": rows})
            rows = rows[np.argsort(rows[:, 0], kind="stable")]
            yield rows[:, 0].astype(np.int64), rows[:, 1].astype(np.int64), rows[:, 2:]


@dataclass(frozen=True, eq=False)
class PointColumns:
    """Says which point each row is.

    Attributes
    ----------
    ids, sizes : those of the bags
    sources : the input. The study's own bags have none, and their rows are places in a bag
    """

    model: Model
    ids: Array
    sizes: Array
    sources: Sequence[NumberedSource] = ()
    reading: ReadOptions = field(default_factory=ReadOptions)

    def tables(self, points: SortedInfluences) -> Iterator[Table]:
        """Yield a table of no rows, and then the points in order."""
        starts = offsets_of(np.array([s.n_rows for s in self.sources] or self.sizes, np.int64))
        ids, nothing = self.ids.astype(object), np.empty(0, np.int64)
        files = np.array([each.source.display_name for each in self.sources], object)
        for index, each in enumerate(self.sources):
            files[index] += "" if each.source.name else f" {index + 1}"
        with ExitStack() as resources:
            names_of = _row_names(resources, self.sources, self.reading, self.model.schema)

            def table(places: Array, bags: Array, values: Array) -> Table:
                owners = np.searchsorted(starts, places, "right") - 1
                ours = Table({"file": files[owners]} if len(files) > 1 else {})
                ours["row"] = rows = places - starts[owners]
                if any(each.has_row_names for each in self.sources):
                    ours["cell"] = np.full(len(rows), "", object)
                    for index, own in grouped(owners):
                        ours["cell"][own] = names_of(index, rows[own])
                ours |= output_columns(self.model, "influence", values)
                return with_own_names(Table({self.model.schema.bag: ids[bags]}), ours)

            yield table(nothing, nothing, np.empty((0, len(outputs_of(self.model.targets)))))
            yield from (table(*stretch) for stretch in points)


def _row_names(
    resources: ExitStack, sources: Sequence[NumberedSource], reading: ReadOptions, schema: Schema
) -> Callable[[int, Array], Array]:
    """Return a function that names increasing rows of a source, and keeps the last source open."""
    options, readers = inherit_options(reading, schema), dict[int, ColumnReader | None]()

    def names(index: int, rows: Array) -> Array:
        if not sources[index].has_row_names:
            return np.full(len(rows), "", object)
        if index not in readers:
            resources.close()
            readers.clear()
            table = resources.enter_context(open_table(sources[index].source, options, schema))
            readers[index] = table.row_names
        read = readers[index]
        assert read is not None
        stretch = np.array(as_strings(read(int(rows[0]), int(rows[-1]) + 1)), object)
        return np.asarray(stretch[rows - rows[0]])

    return names
