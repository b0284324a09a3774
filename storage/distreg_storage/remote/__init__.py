"""Files in object stores, where each operation is a request."""

from distreg_storage.remote.files import RemoteFiles, concurrently, download, open_filesystem

__all__ = ["RemoteFiles", "concurrently", "download", "open_filesystem"]
