"""Reading a set of sources into parts of bags, in bounded memory."""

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
from distreg_dask.readers.grouping.parts import Parts
from distreg_dask.readers.grouping.ready import is_ready, parts_of, reordered
from distreg_dask.readers.grouping.scan import Scan
from distreg_dask.readers.grouping.spool import Spool
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.binding import Binding, bind, unknown_columns
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.schema.inference import infer_schema
from distreg_dask.readers.schema.input_warnings import doubtful_levels, doubtful_target
from distreg_dask.readers.schema.reconcile import inherited, reconcile
from distreg_dask.readers.sources import Source, split_name
from distreg_dask.readers.table import SourceTable
from distreg_dask.readers.targets import target_names, targets_source


@dataclass(frozen=True)
class SourceRecord:
    """A source that was read.

    Attributes
    ----------
    name, stamp : as in `Source`
    digest : of all that was read from it, ids and targets included, whatever the order of rows
    sketch : the smallest distinct hashes of its rows, as uint64
    overlap : the fraction of the sketch known under this name that is among its rows
    """

    name: str
    stamp: str
    digest: str
    sketch: Array
    overlap: float


@dataclass(frozen=True)
class Intake:
    """Checked rows, grouped into parts: the rows of one bag that came from one source.

    Attributes
    ----------
    schema : the columns' roles, or None if there were none and nothing could be read
    parts : what is known of each part
    sources : the sources that were read
    skipped : the sources that were not, each with the reason
    notes : warnings for the user
    counts : "dropped_rows" and "imputed_values"
    take : gives `BagArray` with one bag for each of the given parts; safe to call from many threads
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
    sources, options : what to read and how. The table of targets is passed over if it is listed.
    schema : the roles fixed earlier, or None to infer them from the first source
    skip_bad : leave out a bad source as a whole, instead of raising `InputError`
    keep : columns to carry as categories whatever their role
    known_sketches : the sketches of sources read earlier, by name
    memory : the bytes of rows to hold; the rest wait in a temporary folder until the block ends
    progress : called with the number of rows in each batch
    """
    labels = targets_source(options)
    if labels is not None and labels.name:
        sources = [one for one in sources if not f"{one.name}/".startswith(f"{labels.name}/")]
    with closing(Spool(memory)) as spool:
        gathering = _Gathering(options, schema, keep, spool, len(sources), progress)
        for position, source in enumerate(sources):
            try:
                last_chance = position == len(sources) - 1 and not skip_bad
                gathering.read(source, MinHash(known_sketches.get(source.name)), last_chance)
            except InputError as error:
                if not skip_bad:
                    raise
                gathering.skipped.append((source, str(error)))
        yield gathering.finish()


class _Gathering:
    """What the sources read so far add up to. A source that fails leaves no trace in it."""

    def __init__(
        self,
        options: ReadOptions,
        schema: Schema | None,
        keep: Sequence[str],
        spool: Spool,
        source_count: int,
        progress: Callable[[int], None] | None,
    ) -> None:
        self._fixed = schema or Schema()
        self._schema = schema and reconcile(schema, options)
        self._options = inherited(options, self._schema)
        self._elsewhere = target_names(options) if schema is None and source_count else ()
        self._keep, self._spool, self._several = keep, spool, source_count > 1
        self._progress = progress or (lambda rows: None)
        self.skipped: list[tuple[Source, str]] = []
        self._records: list[SourceRecord] = []
        self._parts: list[Parts] = []
        self._codes: list[Array] = []  # The spool also holds the rows of sources that failed.
        self._next_code = 0
        self._levels: dict[str, Vocabulary] = {}
        self._layout: dict[str, np.dtype[np.generic]] = {}
        self._owners: dict[str, str] = {}
        self._fields_seen: set[str] = set()
        self._notes: list[str] = []
        self._counts = Counter(dropped_rows=0, imputed_values=0)
        self._ready: BagArray | None = None

    def read(self, source: Source, sketch: MinHash, last_chance: bool) -> None:
        """Take in a source. On the `last_chance`, new targets must have been seen by now."""
        with open_table(source, self._options, self._schema) as table:
            schema, notes = self._schema, list[str]()
            if schema is None:
                among_files = source.layout != "memory" and (source.listed or self._several)
                schema, notes = infer_schema(table, self._options, among_files, self._elsewhere)
                self._levels.clear()
                self._spool.close()
            binding = bind(table, schema, self._options, self._keep)
            for name in self._unseen_targets(schema) if last_chance else ():
                table.names.require(name, "--target")
            kinds = dict(schema.kinds)
            if not self._several and is_ready(source.content, schema, binding):
                parts = parts_of(source.content, schema, binding, sketch, kinds)
                self._ready = reordered(source.content, schema, binding)
                self._progress(len(source.content.points))
            else:
                parts = self._scan(source, table, schema, binding, sketch, kinds)
        if self._schema is not None and (unknown := unknown_columns(table, schema, binding)):
            notes.append(f"Left out, because the study has no role for them: {listing(unknown)}.")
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
        binding: Binding,
        sketch: MinHash,
        kinds: dict[str, str],
    ) -> Parts:
        levels = {name: self._levels.setdefault(name, Vocabulary()) for name in binding.categories}
        lengths = {name: len(vocabulary) for name, vocabulary in levels.items()}
        only_id = _id_of(source, self._options.bag_from or schema.bag_from)
        scan = Scan(table, schema, self._options, binding, only_id, levels, kinds, sketch)
        first, layout = self._next_code, dict(self._layout)
        try:
            for codes, arrays in scan:
                self._next_code = max(self._next_code, first + int(codes.max()) + 1)
                for name, array in arrays.items():
                    layout[name] = np.result_type(array.dtype, layout.get(name, array.dtype))
                self._spool.add(codes + first, arrays)
                self._progress(len(codes))
            parts = scan.parts(len(self._records))
            if binding.bag is None or table.numbered:
                self._claim(parts.ids, source, table)
        except InputError:
            for name, length in lengths.items():
                levels[name].forget_after(length)
            raise
        self._layout = layout
        self._codes.append(first + np.arange(len(parts)))
        self._counts.update(scan.counts)
        table.notes.extend(scan.notes)
        return parts

    def _claim(self, ids: Array, source: Source, table: SourceTable) -> None:
        """Ids that the user did not write must not merge two sources' rows by coincidence."""
        if (bag := next((bag for bag in ids if bag in self._owners), None)) is not None:
            remedy = (
                "Give their bags ids, or --bag-from file if each file is one bag"
                if table.numbered and not self._options.bag_from
                else "Rename one, or --bag-from folder"
            )
            raise InputError(
                f"{self._owners[bag]} and {source.label} would both be bag {bag!r}. {remedy}."
            )
        if (self._options.bag_from or self._fixed.bag_from) != "folder":
            self._owners.update(dict.fromkeys(ids, source.label))

    def _unseen_targets(self, schema: Schema) -> list[str]:
        seen = {*self._fixed.targets, *self._fields_seen}
        return [name for name in schema.targets if name not in seen]

    def finish(self) -> Intake:
        """The result, once every source has been read or skipped."""
        schema = self._schema
        if schema is not None and (unseen := self._unseen_targets(schema)):
            if self._records or not self.skipped:
                raise InputError(f"No file has the column {listing(unseen)}. Check --target.")
            schema = self._fixed
        self._spool.finish()
        kinds = {name: schema.kinds.get(name) for name in schema.fields} if schema else {}
        parts = Parts.concatenate(self._parts, kinds)
        codes = np.concatenate([np.empty(0, np.int64), *self._codes])
        self._parts, self._codes = [], []

        def take(indices: Sequence[int] | Array) -> BagArray:
            chosen = np.asarray(indices, np.int64)
            if self._ready is not None:
                return self._ready[chosen]
            return self._take(codes[chosen], parts.sizes[chosen], parts.ids[chosen])

        for name in schema.categorical if schema and self._levels else ():
            self._notes += doubtful_levels(name, self._levels[name].texts)
        for name in schema.targets if schema else ():
            self._notes += doubtful_target(name, parts.fields[name])
        notes = list(dict.fromkeys(self._notes))
        return Intake(schema, parts, self._records, self.skipped, notes, dict(self._counts), take)

    def _take(self, codes: Array, sizes: Array, ids: Array) -> BagArray:
        columns = self._schema.numeric if self._schema else ()
        rows = int(sizes.sum())
        arrays = {"points": np.empty((rows, len(columns)), self._layout.get("points"))}
        if "weights" in self._layout:
            arrays["weights"] = np.ones((rows, 1))
        arrays["categories"] = np.empty((rows, len(self._levels)), np.int32)
        self._spool.take(codes, sizes, arrays)
        weights = arrays["weights"][:, 0] if "weights" in arrays else None
        categories = {
            name: levels.decode(arrays["categories"][:, position])
            for position, (name, levels) in enumerate(self._levels.items())
        }
        return BagArray(arrays["points"], offsets_of(sizes), ids, weights, columns, categories)


def _id_of(source: Source, bag_from: str | None) -> str:
    """The id of a source that is one bag."""
    path = PurePosixPath(source.name or "0")
    return path.parent.name if bag_from == "folder" else split_name(path.name)[0]
