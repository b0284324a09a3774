"""Reading a list of sources and grouping their rows by bag, in bounded memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from types import MappingProxyType

import numpy as np

from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.bags import BagArray
from distreg_dask.errors import InputError, listing
from distreg_dask.readers.formats import open_table
from distreg_dask.readers.grouping.codes import Vocabulary
from distreg_dask.readers.grouping.digests import MinHash
from distreg_dask.readers.grouping.external_sort import ExternalSorter
from distreg_dask.readers.grouping.fast_path import apply_schema, can_use_directly, summarize_bags
from distreg_dask.readers.grouping.parts import Parts
from distreg_dask.readers.grouping.scan import TableScan
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.binding import ColumnBinding, bind_columns, unknown_columns
from distreg_dask.readers.schema.consistency import inherit_options, update_schema
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.schema.inference import infer_schema
from distreg_dask.readers.schema.input_warnings import category_warnings, target_warnings
from distreg_dask.readers.sources import Source, split_name
from distreg_dask.readers.table import SourceTable
from distreg_dask.readers.targets import find_targets_source, read_target_names


@dataclass(frozen=True)
class SourceRecord:
    """What is remembered of a source that was read, in order to recognise it later.

    Attributes
    ----------
    name, stamp : str
        As in `Source`.
    digest : str
        A hash of all that was read from it, ids and targets included, whatever the order of rows.
    sketch : array of uint64
        The smallest distinct hashes of its rows (see `MinHash`).
    overlap : float
        The fraction of the earlier sketch under the same name that is found among its rows.

    Examples
    --------
    >>> from distreg_dask.readers import expand
    >>> with gather(expand({"bag": ["a", "b"], "x": [1, 2]}), ReadOptions()) as intake:
    ...     len(intake.sources[0].sketch)
    2
    """

    name: str
    stamp: str
    digest: str
    sketch: Array
    overlap: float


@dataclass(frozen=True)
class Intake:
    """The result of `gather`: checked rows, grouped into parts.

    A part is the rows of one bag that came from one source.

    Attributes
    ----------
    schema : Schema or None
        The columns' roles. It is None if no schema was given and no source could be read.
    parts : Parts
        The id, size, digest and fields of each part.
    sources : list of SourceRecord
        The sources that were read.
    skipped : list of (Source, str)
        The sources that could not be read, each with the reason.
    notes : list of str
        Warnings for the user.
    counts : mapping
        The numbers of "dropped_rows" and "imputed_values".
    take : callable
        Given indices of parts, returns a `BagArray` with one bag for each. It is thread-safe.

    Examples
    --------
    >>> from distreg_dask.readers import expand
    >>> with gather(expand({"bag": ["a", "b", "a"], "x": [1, 2, 3]}), ReadOptions()) as intake:
    ...     intake.take([0]).points.tolist()
    [[1.0], [3.0]]
    """

    schema: Schema | None
    parts: Parts
    sources: list[SourceRecord]
    skipped: list[tuple[Source, str]]
    notes: list[str]
    counts: Mapping[str, int]
    take: Callable[[Sequence[int] | Array], BagArray]


@contextmanager
def gather(
    sources: Sequence[Source],
    options: ReadOptions,
    schema: Schema | None = None,
    *,
    skip_bad: bool = False,
    keep: Sequence[str] = (),
    known_sketches: Mapping[str, Array] = MappingProxyType({}),
    memory: int = 2**29,
    progress: Callable[[int], None] | None = None,
) -> Iterator[Intake]:
    """Stream each source once, check it, and group its rows by bag.

    Parameters
    ----------
    sources : sequence of Source
        What to read. If the table of targets is among them, it is left out.
    options : ReadOptions
        How to read them.
    schema : Schema, optional
        The roles fixed earlier. By default, they are inferred from the first source.
    skip_bad : bool
        Leave out a bad source as a whole, instead of raising `InputError`.
    keep : sequence of str
        Columns to carry as categories, whatever their role.
    known_sketches : mapping
        The sketches of sources that were read earlier, by name.
    memory : int
        The bytes of rows to hold in memory. The rest are written to a temporary file.
    progress : callable, optional
        Called with the number of rows in each batch.

    Yields
    ------
    Intake
        The grouped rows, which can be taken until the ``with`` block ends.

    Examples
    --------
    >>> from distreg_dask.readers import expand
    >>> with gather(expand({"bag": ["a", "b", "a"], "x": [1, 2, 3]}), ReadOptions()) as intake:
    ...     intake.schema.numeric, intake.parts.ids.tolist()
    (('x',), ['a', 'b'])
    """
    target_table = find_targets_source(options)
    if target_table is not None and target_table.name:
        sources = [
            source
            for source in sources
            if not f"{source.name}/".startswith(f"{target_table.name}/")
        ]
    with closing(ExternalSorter(memory)) as sorter:
        builder = _IntakeBuilder(options, schema, keep, sorter, len(sources), progress)
        for position, source in enumerate(sources):
            try:
                require_targets = position == len(sources) - 1 and not skip_bad
                builder.read(source, MinHash(known_sketches.get(source.name)), require_targets)
            except InputError as error:
                if not skip_bad:
                    raise
                builder.skipped.append((source, str(error)))
        yield builder.finish()


class _IntakeBuilder:
    """Accumulates sources into an `Intake`. A source that fails adds nothing to the result."""

    def __init__(
        self,
        options: ReadOptions,
        schema: Schema | None,
        keep: Sequence[str],
        sorter: ExternalSorter,
        source_count: int,
        progress: Callable[[int], None] | None,
    ) -> None:
        self._initial_schema = schema or Schema()
        self._schema = schema and update_schema(schema, options)
        self._options = inherit_options(options, self._schema)
        self._external_targets = (
            read_target_names(options) if schema is None and source_count else ()
        )
        self._keep, self._sorter, self._has_several_sources = keep, sorter, source_count > 1
        self._progress = progress or (lambda rows: None)
        self.skipped: list[tuple[Source, str]] = []
        self._records: list[SourceRecord] = []
        self._parts: list[Parts] = []
        # Each part's code in the sorter, which also holds the rows of sources that failed.
        self._codes: list[Array] = []
        self._next_code = 0
        self._levels: dict[str, Vocabulary] = {}
        self._dtypes: dict[str, np.dtype[np.generic]] = {}
        self._source_of_id: dict[str, str] = {}
        self._fields_seen: set[str] = set()
        self._notes: list[str] = []
        self._counts = Counter(dropped_rows=0, imputed_values=0)
        self._direct_bags: BagArray | None = None

    def read(self, source: Source, sketch: MinHash, require_targets: bool) -> None:
        """Read one source. If `require_targets`, it must have each new target not yet seen."""
        with open_table(source, self._options, self._schema) as table:
            schema, notes = self._schema, list[str]()
            if schema is None:
                is_one_of_many = source.layout != "memory" and (
                    source.listed or self._has_several_sources
                )
                schema, notes = infer_schema(
                    table, self._options, is_one_of_many, self._external_targets
                )
                self._levels.clear()
                self._sorter.close()
            binding = bind_columns(table, schema, self._options, self._keep)
            for name in self._unseen_targets(schema) if require_targets else ():
                table.lookup.require(name, "--target")
            kinds = dict(schema.kinds)
            if not self._has_several_sources and can_use_directly(source.content, schema, binding):
                parts = summarize_bags(source.content, schema, binding, sketch, kinds)
                self._direct_bags = apply_schema(source.content, schema, binding)
                self._progress(len(source.content.points))
            else:
                parts = self._scan(source, table, schema, binding, sketch, kinds)
        if self._schema is not None and (unknown := unknown_columns(table, schema, binding)):
            notes.append(
                "These columns are left out, because the study has no role for them: "
                f"{listing(unknown)}."
            )
        self._schema = replace(schema, kinds=kinds)
        self._fields_seen.update(binding.fields)
        self._notes += notes + table.notes
        self._parts.append(parts)
        record = SourceRecord(
            source.name, source.stamp, parts.digest(), sketch.smallest, sketch.overlap
        )
        self._records.append(record)

    def _scan(
        self,
        source: Source,
        table: SourceTable,
        schema: Schema,
        binding: ColumnBinding,
        sketch: MinHash,
        kinds: dict[str, str],
    ) -> Parts:
        levels = {name: self._levels.setdefault(name, Vocabulary()) for name in binding.categories}
        lengths = {name: len(vocabulary) for name, vocabulary in levels.items()}
        single_bag_id = _id_from_path(source, self._options.bag_from or schema.bag_from)
        scan = TableScan(
            table, schema, self._options, binding, single_bag_id, levels, kinds, sketch
        )
        first, dtypes = self._next_code, dict(self._dtypes)
        try:
            for codes, arrays in scan:
                self._next_code = max(self._next_code, first + int(codes.max()) + 1)
                for name, array in arrays.items():
                    dtypes[name] = np.result_type(array.dtype, dtypes.get(name, array.dtype))
                self._sorter.add(codes + first, arrays)
                self._progress(len(codes))
            parts = scan.parts(len(self._records))
            if binding.bag is None or table.has_generated_ids:
                self._reserve_ids(parts.ids, source, table)
        except InputError:
            for name, length in lengths.items():
                levels[name].truncate(length)
            raise
        self._dtypes = dtypes
        self._codes.append(first + np.arange(len(parts)))
        self._counts.update(scan.counts)
        table.notes.extend(scan.notes)
        return parts

    def _reserve_ids(self, ids: Array, source: Source, table: SourceTable) -> None:
        """Refuse a generated id that another source has, since their rows would be merged."""
        if (bag := next((bag for bag in ids if bag in self._source_of_id), None)) is not None:
            remedy = (
                "Give their bags ids, or give --bag-from file if each file is one bag"
                if table.has_generated_ids and not self._options.bag_from
                else "Rename one of the files, or give --bag-from folder"
            )
            raise InputError(
                f"{self._source_of_id[bag]} and {source.display_name} would both be bag {bag!r}. "
                f"{remedy}."
            )
        if (self._options.bag_from or self._initial_schema.bag_from) != "folder":
            self._source_of_id.update(dict.fromkeys(ids, source.display_name))

    def _unseen_targets(self, schema: Schema) -> list[str]:
        seen = {*self._initial_schema.targets, *self._fields_seen}
        return [name for name in schema.targets if name not in seen]

    def finish(self) -> Intake:
        """Return the result, once every source has been read or skipped."""
        schema = self._schema
        if schema is not None and (unseen := self._unseen_targets(schema)):
            if self._records or not self.skipped:
                raise InputError(f"No file has the column {listing(unseen)}. Check --target.")
            schema = self._initial_schema
        self._sorter.finish()
        kinds = {name: schema.kinds.get(name) for name in schema.fields} if schema else {}
        parts = Parts.concatenate(self._parts, kinds)
        codes = np.concatenate([np.empty(0, np.int64), *self._codes])
        self._parts, self._codes = [], []

        def take(indices: Sequence[int] | Array) -> BagArray:
            chosen = np.asarray(indices, np.int64)
            if self._direct_bags is not None:
                return self._direct_bags[chosen]
            return self._take(codes[chosen], parts.sizes[chosen], parts.ids[chosen])

        for name in schema.categorical if schema and self._levels else ():
            self._notes += category_warnings(name, self._levels[name].texts)
        for name in schema.targets if schema else ():
            self._notes += target_warnings(name, parts.fields[name])
        notes = list(dict.fromkeys(self._notes))
        return Intake(schema, parts, self._records, self.skipped, notes, dict(self._counts), take)

    def _take(self, codes: Array, sizes: Array, ids: Array) -> BagArray:
        columns = self._schema.numeric if self._schema else ()
        rows = int(sizes.sum())
        arrays = {"points": np.empty((rows, len(columns)), self._dtypes.get("points"))}
        if "weights" in self._dtypes:
            arrays["weights"] = np.ones((rows, 1))
        arrays["categories"] = np.empty((rows, len(self._levels)), np.int32)
        self._sorter.take(codes, sizes, arrays)
        weights = arrays["weights"][:, 0] if "weights" in arrays else None
        categories = {
            name: levels.decode(arrays["categories"][:, position])
            for position, (name, levels) in enumerate(self._levels.items())
        }
        return BagArray(arrays["points"], offsets_of(sizes), ids, weights, columns, categories)


def _id_from_path(source: Source, bag_from: str | None) -> str:
    """Return the bag id for a source that is one bag: its file's or its folder's name."""
    path = PurePosixPath(source.name or "0")
    return path.parent.name if bag_from == "folder" else split_name(path.name)[0]
