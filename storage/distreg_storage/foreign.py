"""Read-only access to Zarr stores that other programs wrote, in format 2 or 3."""

import math
from typing import Any

import zarr
from zarr.storage import FsspecStore, LocalStore


def open_foreign(filesystem: Any, path: str) -> Any:
    """The group or array at a path of an fsspec file system. Chunks are read on slicing."""
    if "file" in filesystem.protocol:
        return zarr.open(LocalStore(path, read_only=True), mode="r")
    return zarr.open(FsspecStore.from_mapper(filesystem.get_mapper(path), read_only=True), mode="r")


def arrays_in(group: Any) -> dict[str, Any]:
    """A group's arrays and those of its direct subgroups, by path, in order."""
    members = sorted(group.members(max_depth=1), key=lambda member: member[0])
    return {path: node for path, node in members if isinstance(node, zarr.Array)}


def count_chunks(array: Any) -> tuple[int, int]:
    """How many of an array's chunks are stored, and how many it has. The rest read as its fill."""
    sizes = zip(array.shape, array.chunks, strict=True)
    expected = math.prod(math.ceil(length / chunk) for length, chunk in sizes)
    return int(array.nchunks_initialized), expected
