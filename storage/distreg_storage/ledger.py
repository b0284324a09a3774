"""A log of numbered, immutable documents, each committed by creating its file exclusively."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from distreg_storage.errors import DamagedError
from distreg_storage.store import Document, Store

_ENTRY, _COPY, _SPENT = "json", "copy.json", "spent.json"


@dataclass(frozen=True)
class Ledger:
    """The documents ``<folder>/00000001.json``, ``<folder>/00000002.json``, ….

    Each has a copy beside it, so that losing one file does not undo a commit. No number is used
    twice, even after its entry is deleted.
    """

    store: Store
    folder: str

    def key(self, number: int, suffix: str = _ENTRY) -> str:
        """Return the key of an entry or, with another `suffix`, of a file beside it."""
        return f"{self.folder}/{number:08d}.{suffix}"

    def numbers(self, fresh: bool = False) -> list[int]:
        """Return the numbers of the entries, in increasing order.

        Unless they must be `fresh`, they are as this command last found them: see `Store.recall`.
        """
        listed = partial(self._numbers_with, _ENTRY, _COPY)
        return list(self.store.recall(self.folder, listed, fresh))

    def head(self) -> int:
        """Return the number of the newest entry, or 0 if there is none."""
        return max(self.numbers(), default=0)

    def read(self, number: int) -> Document | None:
        """Return an entry, or None. Raise `DamagedError` only if its copy is unusable too."""
        try:
            entry = self.store.read(self.key(number), immutable=True)
        except DamagedError:
            if (entry := self.store.read(self.key(number, _COPY))) is None:
                raise
        return self.store.read(self.key(number, _COPY)) if entry is None else entry

    def commit(self, number: int, document: Document) -> bool:
        """Write an entry, and return True, unless its number or a higher one has been used.

        If several writers commit the same number at once, exactly one succeeds.
        """
        # A deleted entry leaves a gap, where exclusive create alone would let a stale writer in.
        if number <= self._highest_used():
            self.store.forget()
            return False
        return self._create(number, document)

    def append(self, document: Document) -> int:
        """Commit an entry that does not depend on those before it, and return its number."""
        number = self._highest_used() + 1
        while not self._create(number, document):
            number = max(number, self._highest_used()) + 1
        return number

    def retire(self, number: int) -> None:
        """Delete an entry. Call this only under an exclusive lease."""
        if number == self._highest_used():
            self.store.write(self.key(number, _SPENT), {})
        # The copy goes first, since a copy without its entry counts as damage.
        self.store.delete(self.key(number, _COPY), self.key(number))
        self.store.forget()

    def find_damage(self, number: int) -> list[DamagedError]:
        """Return the damage to an entry's two files. A copy missing after a crash is not damage."""
        found = []
        for suffix in (_ENTRY, _COPY):
            key = self.key(number, suffix)
            try:
                if self.store.read(key, immutable=True) is None and suffix == _ENTRY:
                    found.append(DamagedError(key, "it is missing"))
            except DamagedError as error:
                found.append(error)
        return found

    def repair(self, number: int) -> bool:
        """Rewrite an entry and its copy unless both are intact and equal. Return whether it did."""
        entry, copy = self.read(number), self.key(number, _COPY)
        if not self.find_damage(number) and self.store.read(copy, immutable=True) == entry:
            return False
        if entry is None:
            raise DamagedError(self.key(number), "it is missing")
        self.rewrite(number, entry)
        return True

    def rewrite(self, number: int, document: Document) -> None:
        """Replace an entry with one that means the same. Call this only under an exclusive lease.

        The copy goes first, so that the entry itself shows whether the work was finished.
        """
        for suffix in (_COPY, _ENTRY):
            self.store.write(self.key(number, suffix), document)

    def _create(self, number: int, document: Document) -> bool:
        try:
            if not self.store.write(self.key(number), document, exclusive=True):
                return False
        finally:
            self.store.forget()
        with suppress(OSError):  # The commit stands, and `repair` makes the copy later.
            self.store.write(self.key(number, _COPY), document)
        return True

    def _highest_used(self) -> int:
        return max(self._numbers_with(_ENTRY, _COPY, _SPENT), default=0)

    def _numbers_with(self, *suffixes: str) -> list[int]:
        names = [key.rpartition("/")[2].partition(".") for key in self.store.children(self.folder)]
        return sorted(
            {int(stem) for stem, _, suffix in names if stem.isdecimal() and suffix in suffixes}
        )
