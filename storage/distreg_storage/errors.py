"""What can go wrong with stored data, other than the `OSError` of a failed read or write."""


class StorageError(Exception):
    """The base of this package's errors."""


class FormatError(StorageError):
    """The location holds something that this version cannot read."""


class NewerFormatError(FormatError):
    """It was written by a later version."""


class DamagedError(StorageError):
    """Part of the object or document at `key` is missing, or fails its checksum."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(key, reason)
        self.key = key
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.key} is damaged: {self.reason}"
