"""Numbered, immutable documents, committed by exclusive create."""

from contextlib import suppress
from dataclasses import dataclass

from distreg_storage.errors import DamagedError
from distreg_storage.store import Document, Store

_ENTRY, _COPY, _SPENT = "json", "copy.json", "spent.json"


@dataclass(frozen=True)
class Ledger:
    """The documents ``<folder>/00000001.json``, ``<folder>/00000002.json``, ….

    Each has a copy beside it, so that losing one file does not undo a commit. No number is used
    twice, even after its entry is retired.
    """

    store: Store
    folder: str

    def key(self, number: int, suffix: str = _ENTRY) -> str:
        """Where an entry is kept."""
        return f"{self.folder}/{number:08d}.{suffix}"

    def numbers(self) -> list[int]:
        """The numbers of the entries, in order."""
        return self._listed(_ENTRY, _COPY)

    def head(self) -> int:
        """The highest number of an entry, or 0."""
        return max(self.numbers(), default=0)

    def read(self, number: int) -> Document | None:
        """An entry, or None. Raises `DamagedError` only if its copy cannot stand in."""
        try:
            entry = self.store.read(self.key(number))
        except DamagedError:
            if (entry := self.store.read(self.key(number, _COPY))) is None:
                raise
        return self.store.read(self.key(number, _COPY)) if entry is None else entry

    def commit(self, number: int, document: Document) -> bool:
        """Write an entry after all others. Of several writers of one number, one gets True."""
        # A retired entry leaves a gap, in which exclusive create alone would succeed unseen.
        if number <= self._last_used() or not self.store.write(self.key(number), document, True):
            return False
        with suppress(OSError):  # The commit stands, and `mend` makes the copy later.
            self.store.write(self.key(number, _COPY), document)
        return True

    def append(self, document: Document) -> int:
        """Commit an entry that does not depend on those before it, and return its number."""
        number = self._last_used() + 1
        while not self.commit(number, document):
            number += 1
        return number

    def retire(self, number: int) -> None:
        """Delete an entry. Call this only under an exclusive lease."""
        if number == self._last_used():
            self.store.write(self.key(number, _SPENT), {})
        self.store.delete(self.key(number, _COPY))
        self.store.delete(self.key(number))

    def faults(self, number: int) -> list[DamagedError]:
        """What is wrong with an entry's two files. A crash may leave no copy, which is no fault."""
        found = []
        for suffix in (_ENTRY, _COPY):
            key = self.key(number, suffix)
            try:
                if self.store.read(key) is None and suffix == _ENTRY:
                    found.append(DamagedError(key, "it is missing"))
            except DamagedError as error:
                found.append(error)
        return found

    def mend(self, number: int) -> bool:
        """Write an entry and its copy again, unless both are sound. Returns whether it did."""
        if not self.faults(number) and self.store.read(self.key(number, _COPY)) is not None:
            return False
        entry = self.read(number)
        if entry is None:
            raise DamagedError(self.key(number), "it is missing")
        for suffix in (_ENTRY, _COPY):
            self.store.write(self.key(number, suffix), entry)
        return True

    def _last_used(self) -> int:
        return max(self._listed(_ENTRY, _COPY, _SPENT), default=0)

    def _listed(self, *suffixes: str) -> list[int]:
        names = [key.rpartition("/")[2].partition(".") for key in self.store.children(self.folder)]
        return sorted({int(stem) for stem, _, end in names if stem.isdecimal() and end in suffixes})
