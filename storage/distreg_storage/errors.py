"""Errors in stored data. A read or a write that fails raises `OSError` instead."""


class StorageError(Exception):
    """The base class of this package's errors."""


class FormatError(StorageError):
    """The location holds something that this version cannot read."""


class NewerFormatError(FormatError):
    """The study or model file has a newer format than this version can read."""


class DamagedError(StorageError):
    """Part of the object or document at `key` is missing, or fails its checksum."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(key, reason)
        self.key = key
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.key} is damaged: {self.reason}"
