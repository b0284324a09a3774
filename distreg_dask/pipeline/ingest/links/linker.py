"""The tasks of ``add --link``, which summarise a Zarr store's bags and copy no points.

A store is divided into ranges of bags, each of which becomes a link. When it is added again, each
range keeps its place, and only the bags that lie in new or changed chunks are read.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from distreg_dask.artifacts import links
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.links import Link
from distreg_dask.errors import InputError
from distreg_dask.pipeline.ingest.staging import StagedShard
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import Source, limits
from distreg_dask.readers.formats import translate_errors
from distreg_dask.readers.formats.arrays.collection import ArrayCollection, BagRange
from distreg_dask.readers.formats.arrays.stores import ForeignZarr, bag_files, is_anndata
from distreg_dask.readers.formats.arrays.tables import open_collection
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.grouping.tasks import ScanItem, ScanJob, TaskResult
from distreg_dask.readers.linking.reader import LinkReader, LinkRecipe, source_at
from distreg_dask.readers.linking.summary import Revision
from distreg_dask.readers.schema.binding import bind_columns, unknown_columns
from distreg_dask.readers.schema.paths import id_from_path
from distreg_storage import DamagedError, Store

_COPY = "Leave out --link to copy its points into the study."


@dataclass(frozen=True, eq=False)
class Linker:
    """Makes the tasks that link each source to a study, whose newest version is `head`."""

    run: Run
    head: Catalog
    dry_run: bool = False

    def __call__(self, job: ScanJob, item: ScanItem) -> list[Callable[[], TaskResult]]:
        """Return a task for each range of a source's bags, or raise `InputError`."""
        name = item.source.display_name
        if item.source.layout != "zarr":
            raise InputError(
                f"{name} cannot be linked, because it is not a Zarr store in a folder. {_COPY}"
            )
        # It is opened by its name alone, as every later command will have to.
        source = replace(source_at(item.source.name), _display_name=name)
        with translate_errors(source, "Zarr"):
            reader, unknown = _open(job, replace(item, source=source))
            is_by_member = reader.recipe.arrangement.division == "members"
            planner = _Planner(self.run.store, reader, self._earlier.get(source.name, []))
            ranges = list(planner.members() if is_by_member else planner.shared_arrays())
        if not ranges:
            raise InputError(f"{name} has no rows. Give a row per point.")
        self.run.prepare_for_tasks()
        notes = tuple(reader.collection.notes)
        common = _LinkJob(self.run.store, source, reader.recipe, unknown, notes, self.dry_run)
        return [partial(common.link, each) for each in ranges]

    @cached_property
    def _earlier(self) -> dict[str, list[Link]]:
        """The sound links of the study, oldest first, by where their stores are."""
        found: dict[str, list[Link]] = {}
        for link in links.load_all(self.run.store, self.head.shards):
            found.setdefault(link.location, []).append(link)
        return found


@dataclass(frozen=True, eq=False)
class _RangeToLink:
    """Some bags, the stamps of their files, and any link that begins with the same bag.

    `bags` is None if they are known to lie where those of `earlier` do.
    """

    bags: BagRange | None
    stamps: Mapping[str, str]
    earlier: Link | None


@dataclass(frozen=True, eq=False)
class _LinkJob:
    """What the tasks of one source have in common."""

    store: Store
    source: Source
    recipe: LinkRecipe
    unknown_columns: tuple[str, ...]
    notes: tuple[str, ...]
    dry_run: bool

    def link(self, task: _RangeToLink) -> TaskResult:
        """Summarise a range of bags, and store its link unless the earlier one still holds."""
        reader, earlier, old = LinkReader(self.source, self.recipe), task.earlier, None
        with suppress(DamagedError):
            old = earlier.summary(self.store) if earlier else None
        try:
            with reader.translating_errors():
                bags = task.bags or (old.bags if old else None)
                if bags is None:
                    assert earlier is not None
                    bags = reader.collection.in_place_of(earlier.outline)
                bags = replace(bags, arrangement=self.recipe.arrangement)
                revision = Revision(reader, bags, task.stamps, old)
                revision.refuse_vanished()
                summary = revision.summarise()
        except InputError as error:
            unseen = InputError(
                f"The workers cannot see {self.source.display_name}. Put it on a shared file "
                f"system at the same path, or at a URL that they can read. {_COPY}"
            )
            is_seen = self.source.filesystem.exists(self.source.path)
            return TaskResult([None], error=error if is_seen else unseen)
        if earlier and revision.is_idle and earlier.about["location"] == self.source.name:
            key, is_new = earlier.key, False
        elif is_new := not self.dry_run:
            key = links.write(self.store, self.source.name, self.recipe, summary, uuid.uuid4().hex)
        else:
            key = ""
        scan, kept = revision.as_scan(summary), summary.kept
        scan = replace(scan, unknown_columns=self.unknown_columns, notes=(*self.notes, *scan.notes))
        effective = None if scan.masses is None else summary.table["effective"][kept]
        rows = None if len(kept) == len(bags) else kept
        points = int(scan.sizes.sum())
        shard = StagedShard(self.store, key, len(kept), points, scan.dtype, effective, True, rows)
        shard.is_adopted = not is_new  # Only a link that was written here may be deleted again.
        return TaskResult([scan], [shard])


def _open(job: ScanJob, item: ScanItem) -> tuple[LinkReader, tuple[str, ...]]:
    """Work out how a store is read. Also return its columns that have no role."""
    source, options, schema = item.source, job.options, job.schema
    store, name = ForeignZarr(source.filesystem, source.path), source.display_name
    if is_anndata(store, options.points):
        raise InputError(f"{name} cannot be linked, because it is AnnData. {_COPY}")
    context = ReadContext(
        source, options, None if item.is_first else schema, False, ExitStack(), None
    )
    collection = open_collection(context, lambda: store.paths, store.node)
    table, roles = collection.table(lambda _: iter(())), collection.arrangement
    if schema.where or schema.id_parts or (schema.time and table.lookup.find(schema.time)):
        raise InputError(
            f"{name} cannot be linked, because a link takes bags as they are stored: with no "
            f"--where, no --window and one --bag, and with any times in --targets. {_COPY}"
        )
    binding = bind_columns(table, schema, options, ())
    if binding.bag is None and table.bag is not None:
        raise InputError(
            f"{name} cannot be linked as one bag, because its arrays hold several. {_COPY}"
        )
    categorical = tuple(table.lookup.matching(*options.categorical))
    bag_from = options.bag_from or schema.bag_from
    bag_id = None if binding.bag else id_from_path(source, bag_from, schema)
    recipe = LinkRecipe(
        roles, binding, schema, options.missing or "error", options.decimal, categorical, bag_id
    )
    reader = LinkReader(source, recipe, store)
    reader.collection.notes += collection.notes
    return reader, () if item.is_first else tuple(unknown_columns(table, schema, binding))


class _Planner:
    """Divides a store into ranges, reading only the boundaries that `earlier` links do not know."""

    def __init__(self, store: Store, reader: LinkReader, earlier: Sequence[Link]) -> None:
        self._store, self._reader, self._zarr = store, reader, reader.store
        division, schema = reader.recipe.arrangement.division, reader.recipe.schema
        self._earlier = [link for link in earlier if link.division == division]
        self._rows = limits.portion_rows(len(schema.features) + len(schema.extras))

    def members(self) -> Iterator[_RangeToLink]:
        """Keep each member with its link. New ones join the last link, as far as it has room."""
        files = self._zarr.member_files(self._reader.recipe.arrangement)
        free, groups = dict(files), list[tuple[dict[str, list[str]], Link | None]]()
        for link in reversed(self._earlier):
            if kept := {m: free.pop(m) for m in link.about["members"] if m in free}:
                groups.insert(0, (kept, link))
        last, last_link = groups.pop() if groups else ({}, None)
        roles = self._reader.recipe.arrangement
        found = [(self._zarr.members(roles, group), each) for group, each in groups]
        rest = self._zarr.members(roles, last | free).cut(self._rows)
        found += [(replace(bags, first=0), None if bags.first else last_link) for bags in rest]
        for bags, earlier in found:
            keys = (key for member in bags.members for key in files[member])
            yield _RangeToLink(bags, {key: self._zarr.stamps[key] for key in keys}, earlier)

    def shared_arrays(self) -> Iterator[_RangeToLink]:
        """Keep the links' ranges, up to one whose boundaries may have moved or that lost a file."""
        collection, by_first = self._reader.collection, {link.first: link for link in self._earlier}
        first, known = 0, np.zeros(1, np.int64)
        while (link := by_first.get(first)) and self._begins_at(link, int(known[-1])):
            sure = self._unmoved(link, collection)
            has_lost = any(then and not self._stamp(key) for key, then in link.stamps.items())
            if sure == link.count and first + sure in by_first and not has_lost:
                yield _RangeToLink(None, self._stamps(link.outline), link)
                first, known = first + sure, link.outline.offsets[-1:]
                continue
            with suppress(DamagedError):
                known = link.bags(self._store).offsets[: sure + 1]
            break
        tail = collection.whole(first + len(known) - 1, int(known[-1]))
        rest = replace(tail, first=first, offsets=np.concatenate([known[:-1], tail.offsets]))
        stamps = (each for link in self._earlier for each in link.stamps.items())
        self._zarr.check_chunks(collection, rest, {k for k, t in stamps if t == self._stamp(k)})
        starts = sorted(start - first for start in by_first if first < start < first + len(rest))
        for start, stop in pairwise([0, *starts, len(rest)]):
            for bags in rest.slice(start, stop).cut(max(self._rows, collection.chunk_rows)):
                yield _RangeToLink(bags, self._stamps(bags), by_first.get(bags.first))

    def _begins_at(self, link: Link, row: int) -> bool:
        """Return whether a link's points are still read as they were, and start at this row."""
        if link.about["signatures"]["points"] != self._reader.signatures["points"]:
            return False
        return bool(self._reader.collection.is_padded or link.about["rows"][0] == row)

    def _unmoved(self, link: Link, collection: ArrayCollection) -> int:
        """Count a link's first bags whose boundaries lie in files that have not changed."""

        def first_changed(bags: BagRange) -> int:
            files = (file for file in bag_files(collection, bags) if file.holds == "bounds")
            changed = (f for f in files if link.stamps.get(f.key) != self._stamp(f.key))
            return min((file.start for file in changed), default=len(bags))

        if not collection.still_has(link.outline):
            return 0
        if first_changed(link.outline) == link.count:
            return link.count
        try:
            return first_changed(link.bags(self._store))
        except DamagedError:
            return 0

    def _stamp(self, key: str) -> str:
        return self._zarr.stamps.get(key, "")

    def _stamps(self, bags: BagRange) -> dict[str, str]:
        return {
            file.key: self._stamp(file.key) for file in bag_files(self._reader.collection, bags)
        }
