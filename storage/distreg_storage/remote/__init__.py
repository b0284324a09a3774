"""Object stores, where each operation is a request, and the means of making few of those."""

from distreg_storage.remote.files import RemoteFiles, concurrently, download, open_filesystem

__all__ = ["RemoteFiles", "concurrently", "download", "open_filesystem"]
