"""Numbered, immutable documents, committed by exclusive create."""

from dataclasses import dataclass

from distreg_storage.store import Document, Store


@dataclass(frozen=True)
class Ledger:
    """The documents ``<folder>/00000001.json``, ``<folder>/00000002.json``, …."""

    store: Store
    folder: str

    def key(self, number: int) -> str:
        """Where an entry is kept."""
        return f"{self.folder}/{number:08d}.json"

    def numbers(self) -> list[int]:
        """The numbers of the entries, in order."""
        stems = [
            key.rpartition("/")[2].partition(".")[0] for key in self.store.children(self.folder)
        ]
        return sorted({int(stem) for stem in stems if stem.isdecimal()})

    def head(self) -> int:
        """The highest number, or 0."""
        return max(self.numbers(), default=0)

    def read(self, number: int) -> Document | None:
        """An entry, or None."""
        return self.store.read(self.key(number))

    def commit(self, number: int, document: Document) -> bool:
        """Write an entry. Of several writers of one number, exactly one gets True."""
        return self.store.write(self.key(number), document, exclusive=True)

    def append(self, document: Document) -> int:
        """Commit an entry that does not depend on those before it, and return its number."""
        number = self.head() + 1
        while not self.commit(number, document):
            number += 1
        return number
