"""Read-only access to Zarr stores that other programs wrote, in format 2 or 3."""

import math
from typing import Any

import zarr
from zarr.storage import FsspecStore, LocalStore


def open_foreign(filesystem: Any, path: str) -> Any:
    """The group or array at a path of an fsspec file system. No chunk is read until it is sliced."""
    if "file" in filesystem.protocol:
        return zarr.open(LocalStore(path, read_only=True), mode="r")
    return zarr.open(FsspecStore.from_mapper(filesystem.get_mapper(path), read_only=True), mode="r")


def arrays_in(group: Any) -> dict[str, Any]:
    """A group's arrays and those of its direct subgroups, by path, in order."""
    members = sorted(group.members(max_depth=1), key=lambda member: member[0])
    return {path: node for path, node in members if isinstance(node, zarr.Array)}


def missing_chunks(array: Any) -> int:
    """How many of an array's chunks are not stored, and so read as its fill value."""
    sizes = zip(array.shape, array.chunks, strict=True)
    expected = math.prod(math.ceil(length / chunk) for length, chunk in sizes)
    return max(0, expected - int(array.nchunks_initialized))
