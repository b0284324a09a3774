"""Zarr stores that users or other programs have written, and the files that their bags lie in."""

from __future__ import annotations

import os
import posixpath
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.errors import InputError, counted
from distreg_dask.readers.filesystems import files_under, is_local
from distreg_dask.readers.formats.arrays.arrangement import Arrangement, children
from distreg_dask.readers.formats.arrays.cells import anndata_table, matrix_node
from distreg_dask.readers.formats.arrays.collection import ArrayCollection, BagRange
from distreg_dask.readers.formats.arrays.elements import has_cells
from distreg_dask.readers.formats.arrays.tables import all_rows, collection_table, open_collection
from distreg_dask.readers.formats.arrays.variables import Variable
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.table import SourceTable
from distreg_storage.foreign import open_foreign

_NODE_FILES = ("zarr.json", ".zarray", ".zgroup")
_METADATA_FILES = (*_NODE_FILES, ".zattrs")


class BagFile(NamedTuple):
    """A file of the array at `path`, on which bags `start` to `stop` of a range depend.

    It `holds` their points, their boundaries, or values of which each bag has one.
    """

    key: str
    path: str
    holds: Literal["points", "bounds", "values"]
    start: int
    stop: int
    depth: int


class ForeignZarr:
    """A user's Zarr store, which is only ever read."""

    def __init__(self, filesystem: Any, root: str) -> None:
        self._filesystem, self._root, self._format = filesystem, root.rstrip("/"), None
        self.node = lru_cache(maxsize=1024)(self._open)

    def _open(self, path: str) -> Any:
        node = open_foreign(self._filesystem, self._root, path, self._format)
        self._format = node.metadata.zarr_format
        return node

    @cached_property
    def stamps(self) -> dict[str, str]:
        """For each file, by its key, a token that begins with its size and changes when it does."""
        if is_local(self._filesystem):
            return dict(_local_stamps(self._root, ""))
        return {
            path[len(self._root) + 1 :]: f"{entry['size']}:{_version_of(entry)}"
            for path, entry in files_under(self._filesystem, self._root).items()
        }

    @cached_property
    def paths(self) -> list[str]:
        """The sorted paths of its arrays and groups, in which the root is ""."""
        parts = (key.rpartition("/") for key in self.stamps)
        return sorted({folder for folder, _, name in parts if name in _NODE_FILES})

    def member_files(self, arrangement: Arrangement) -> dict[str, list[str]]:
        """Return the keys of each member's files, by its path, where each bag is a member."""
        group, files = arrangement.bounds or "", defaultdict(list)
        depth = group.count("/") + 2 if group else 1
        for key in sorted(self.stamps):
            files["/".join(key.split("/")[:depth])].append(key)
        return {m: files[m] for m in children(self.paths, group) if m != arrangement.names}

    def members(self, arrangement: Arrangement, files: dict[str, list[str]]) -> BagRange:
        """Return the range of some members, whose sizes are guessed from those of their `files`."""
        n_files, n_bytes = [], []
        for member, keys in files.items():
            inside = posixpath.join(member, arrangement.points or "", "")
            chunks = [k for k in keys if k.startswith(inside) and not k.endswith(_METADATA_FILES)]
            n_files.append(len(chunks))
            n_bytes.append(sum(int(self.stamps[key].partition(":")[0]) for key in chunks))
        sizes = np.array(n_bytes, np.int64) // (4 * arrangement.dim) + 1
        return BagRange(arrangement, 0, offsets_of(sizes), list(files), n_files)

    def check_chunks(
        self, collection: ArrayCollection, bags: BagRange, seen: Container[str] = ()
    ) -> None:
        """Report the chunks of some bags that are not stored, unless they can be padding.

        The files whose keys are in `seen` have not changed since they were last checked.
        """
        by_path, sizes = defaultdict(list), np.diff(bags.offsets)
        for file in bag_files(collection, bags):
            by_path[file.path].append(file)
        for path, files in by_path.items():
            variable = collection.point_variables.get(path) or collection.variable(path)
            if collection.is_trimmed and variable.fills_with_missing:
                files = [file for file in files if not file.depth]
            elif collection.is_padded:
                files = [f for f in files if f.depth < sizes[f.start : f.stop].max(initial=1)]
            elif files[0].holds == "values" and variable.fills_with_missing:
                continue
            roles = collection.arrangement
            is_column = roles.points is None and files[0].holds == "points"
            keys = {file.key for file in files}
            stored = len(keys & self.stamps.keys())
            of_points = path == roles.points or (is_column and bool(stored))
            collection.report_absent(path, variable, stored, len(keys), of_points)
            if path == roles.points and (variable.shards or stored < len(keys)):
                self._check_rows(collection, bags, variable, seen, stored == len(keys))

    def _check_rows(
        self,
        collection: ArrayCollection,
        bags: BagRange,
        points: Variable,
        seen: Container[str],
        has_files: bool,
    ) -> None:
        """Report the points that lie in no stored chunk, which a count of files does not tell.

        The last chunk may be short, and a shard lacks the chunks that its writer never reached.
        """
        bounds = (bags.first, bags.first + len(bags))
        start, stop = bounds if collection.is_padded else bags.offsets[[0, -1]].tolist()
        files = [file for file in points.files(start, stop) if file.key in self.stamps]
        step = points.chunks[0]
        listed = self._listed_chunks(points, [f.key for f in files if f.key not in seen])
        places = [
            np.arange(file.start // step, file.stop // step)[listed.get(file.key, slice(None))]
            for file in files
        ]
        firsts = np.unique(np.concatenate([np.empty(0, np.int64), *places])) * step
        held = np.clip(firsts + step, start, stop) - np.clip(firsts, start, stop)
        absent, unit = stop - start - int(held.sum()), "bag" if collection.is_padded else "point"
        lack = (
            f"{collection.display_name}: {collection.arrangement.points or 'points'!r} has no "
            f"chunk for {absent:,} of its {counted(stop - start, unit)}"
        )
        if 2 * absent > stop - start:
            raise InputError(
                f"{lack}. Copy it again or, if they are all zeros, save it with "
                "write_empty_chunks=True."
            )
        if absent and has_files:
            collection.notes.append(
                f"{lack}, read as {points.fill_value}. Unless that is all they held, the store is "
                "incomplete."
            )

    def _listed_chunks(self, variable: Variable, keys: list[str]) -> dict[str, Array]:
        """Read the indices of some files, if they are shards. See `Variable.listed_chunks`."""
        if not (variable.shards and keys):
            return {}
        size, is_at_end = variable.shard_index()
        lengths = [int(self.stamps[key].partition(":")[0]) for key in keys]
        starts = [max(0, length - size) if is_at_end else 0 for length in lengths]
        paths, stops = [f"{self._root}/{key}" for key in keys], [at + size for at in starts]
        indices = self._filesystem.cat_ranges(paths, starts, stops)
        for index in indices:
            if isinstance(index, Exception):  # Some file systems return it, whatever they are told.
                raise index
        return dict(zip(keys, map(variable.listed_chunks, indices), strict=True))


def bag_files(collection: ArrayCollection, bags: BagRange) -> Iterator[BagFile]:
    """Yield the chunk files, stored or not, that some bags of shared arrays depend on."""
    roles, first, count = collection.arrangement, bags.first, len(bags)
    if not count:
        return
    edges = (first + np.arange(count + 1)) * collection.width
    edges = edges if collection.is_padded else bags.offsets
    for path, variable in collection.point_variables.items():
        unit = collection.width if len(variable.shape) > 1 else 1
        # A run of equal ids ends where the next row has another.
        is_runs = roles.division == "rows" and path == roles.ids
        for file in variable.files(int(edges[0]) // unit, int(edges[-1]) // unit + is_runs):
            start = int(np.searchsorted(edges[1:] + is_runs, file.start * unit, "right"))
            stop = int(np.searchsorted(edges[:-1], file.stop * unit))
            depth = file.depth if collection.is_padded else 0
            yield BagFile(file.key, path, "bounds" if is_runs else "points", start, stop, depth)
    per_bag = [roles.bounds, roles.ids, *roles.per_bag.values()]
    for path in filter(None, [] if roles.division == "rows" else per_bag):
        ends = roles.division == "offsets" and path == roles.bounds
        for file in collection.variable(path).files(first, first + count + ends):
            start, stop = max(file.start - first - ends, 0), min(file.stop - first, count)
            holds: Any = "bounds" if path == roles.bounds else "values"
            yield BagFile(file.key, path, holds, start, stop, 0)


def open_zarr(context: ReadContext) -> SourceTable:
    """Open a group of arrays, a single array of points, or AnnData."""
    store = ForeignZarr(context.source.filesystem, context.source.path)
    if not isinstance(context.portion, BagRange) and is_anndata(store, context.options.points):
        return _open_anndata(context, store)
    collection = open_collection(context, lambda: store.paths, store.node)
    roles = collection.arrangement

    def all_bags() -> BagRange:
        if roles.division == "members":
            return store.members(roles, store.member_files(roles))
        bags = all_rows(collection)
        store.check_chunks(collection, bags)
        return bags

    return collection_table(context, collection, all_bags)


def is_anndata(store: ForeignZarr, points: str | None) -> bool:
    """Return whether a store was written by anndata, which did not say so before its release 0.8.

    Such an older store is read as plain arrays if the user has named its `points`.
    """
    root = store.node("")
    if root.attrs.get("encoding-type") == "anndata":
        return True
    return not points and "obs" in store.paths and has_cells(root)


def _open_anndata(context: ReadContext, store: ForeignZarr) -> SourceTable:
    root = store.node("")
    table, matrix = anndata_table(context, root), matrix_node(context, root).name.lstrip("/")
    checker = ArrayCollection(context.display_name, Arrangement("rows", context.bag), store.node)
    for path in _nodes_under(store, (matrix, f"obs/{context.bag}")) if not context.portion else ():
        if hasattr(store.node(path), "shape"):
            variable: Variable = checker.variable(path)
            keys = {file.key for file in variable.files(0, len(variable))}
            checker.report_absent(path, variable, len(keys & store.stamps.keys()), len(keys), False)
    table.notes.extend(checker.notes)
    return table


def _nodes_under(store: ForeignZarr, tops: Sequence[str]) -> list[str]:
    return [path for path in store.paths if f"{path}/".startswith(tuple(f"{t}/" for t in tops))]


def _local_stamps(folder: str, prefix: str) -> Iterator[tuple[str, str]]:
    """Stamp files with the time of their last change of status, which no program can set back."""
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # A writer has just renamed or deleted it.
                if entry.is_dir():
                    yield from _local_stamps(entry.path, f"{prefix}{entry.name}/")
                else:
                    status = entry.stat()
                    times = f"{status.st_mtime_ns:x}:{status.st_ctime_ns:x}"
                    yield prefix + entry.name, f"{status.st_size}:{times}"


def _version_of(entry: Any) -> str:
    keys = ("ETag", "etag", "mtime", "LastModified", "last_modified", "created")
    return str(next((entry[key] for key in keys if entry.get(key)), "")).strip('"')
