"""Read-only access to Zarr stores that other programs wrote, in format 2 or 3."""

import math
from typing import Any

import zarr
from zarr.storage import FsspecStore, LocalStore


def open_foreign(filesystem: Any, path: str) -> Any:
    """Open the group or array at a path of an fsspec file system. Chunks are read lazily."""
    if "file" in filesystem.protocol:
        return zarr.open(LocalStore(path, read_only=True), mode="r")
    return zarr.open(FsspecStore.from_mapper(filesystem.get_mapper(path), read_only=True), mode="r")


def arrays_in(group: Any) -> dict[str, Any]:
    """Return the arrays of a group and of its direct subgroups, sorted by path."""
    members = sorted(group.members(max_depth=1), key=lambda member: member[0])
    return {path: node for path, node in members if isinstance(node, zarr.Array)}


def count_chunks(array: Any) -> tuple[int, int]:
    """Return an array's numbers of stored and of all chunks. Others read as the fill value."""
    sizes = zip(array.shape, array.chunks, strict=True)
    expected = math.prod(math.ceil(length / chunk) for length, chunk in sizes)
    return int(array.nchunks_initialized), expected
