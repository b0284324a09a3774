"""Errors in stored data. A read or a write that fails raises `OSError` instead."""


class StorageError(Exception):
    """The base class of this package's errors."""


class FormatError(StorageError):
    """The location holds something that this version cannot read, or cannot hold a study."""


class NewerFormatError(FormatError):
    """The study or model file has a newer format than this version can read."""


class UnsafeStoreError(FormatError):
    """The store at `root` cannot create a file exclusively, for the given `reason`."""

    def __init__(self, root: str, reason: str) -> None:
        super().__init__(root, reason)
        self.root = root
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"A study cannot be written at {self.root}: {self.reason}. Two writers there could "
            "overwrite each other's commits. Put the study on a disk with hard links, or in an "
            "object store with conditional writes."
        )


class DamagedError(StorageError):
    """Part of the object or document at `key` is missing, or fails its checksum."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(key, reason)
        self.key = key
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.key} is damaged: {self.reason}"
