"""Read-only access to Zarr stores that other programs wrote, in format 2 or 3."""

from typing import Any


def open_foreign(filesystem: Any, root: str, path: str = "", zarr_format: Any = None) -> Any:
    """Open a group or an array of the store at `root`. Chunks are read lazily.

    Consolidated metadata is ignored, since a writer that appends need not bring it up to date.
    Giving `zarr_format` saves the requests for the other format's metadata.
    """
    import zarr  # Only a process that reads such a store pays for the import.
    from zarr.storage import FsspecStore, LocalStore

    store = (
        LocalStore(root, read_only=True)
        if "file" in filesystem.protocol
        else FsspecStore.from_mapper(filesystem.get_mapper(root), read_only=True)
    )
    return zarr.open(store, path=path, mode="r", zarr_format=zarr_format, use_consolidated=False)
