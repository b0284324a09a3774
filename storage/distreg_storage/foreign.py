"""Read-only access to Zarr stores that other programs wrote, in format 2 or 3."""

import asyncio
from typing import Any

from distreg_storage.remote import download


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
        else FsspecStore(_threaded(filesystem), read_only=True, path=root)
    )
    return zarr.open(store, path=path, mode="r", zarr_format=zarr_format, use_consolidated=False)


def _threaded(filesystem: Any) -> Any:
    """Let Zarr use a file system's own connections, and fetch a chunk with one request.

    Left to itself it opens a second session, which is never closed, and asks for each size first.
    """
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

    async def fetch(path: str, start: int | None = None, end: int | None = None) -> bytes:
        if start is None and end is None:
            return await asyncio.to_thread(download, filesystem, path)
        return bytes(await asyncio.to_thread(filesystem.cat_file, path, start=start, end=end))

    wrapper = AsyncFileSystemWrapper(filesystem, asynchronous=True)
    wrapper._cat_file = fetch
    return wrapper
