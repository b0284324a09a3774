"""Finding columns by name, whatever their letter case and spacing."""

import re
import unicodedata
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache

from distreg_dask.errors import InputError, listing, suggestion

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))


def normalize_text(text: str) -> str:
    """Remove invisible differences: outer spaces, zero-width marks and Unicode forms."""
    if text.isascii():
        return text.strip()
    return unicodedata.normalize("NFC", text).translate(_INVISIBLE).replace("\xa0", " ").strip()


@lru_cache(maxsize=2**16)
def fold_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spacing or underscores."""
    return re.sub(r"[\s_]+", " ", normalize_text(name).casefold())


class ColumnLookup:
    """Finds a table's columns by name or pattern. Messages call the table `display_name`."""

    def __init__(self, names: Iterable[str], display_name: str) -> None:
        self._names = dict.fromkeys(names)
        self._display_name = display_name

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self._names:
            spellings.setdefault(fold_name(name), []).append(name)
        return spellings

    def find(self, name: str) -> str | None:
        """Return the column with exactly this name, else another spelling of it, else None."""
        if name in self._names:
            return name
        found = self._spellings.get(fold_name(name), [])
        if len(found) > 1:
            raise InputError(
                f"{self._display_name}: {name!r} could be any of {listing(found)}. "
                "Spell it exactly."
            )
        return found[0] if found else None

    def require(self, name: str, role: str) -> str:
        """Like `find`, but raise `InputError` if it is absent. `role` says what it is for."""
        found = self.find(name)
        if found is None:
            raise InputError(
                f"{self._display_name} has no column {name!r} ({role}). "
                f"{suggestion(name, self._names)}"
            )
        return found

    def matching(self, *patterns: str) -> list[str]:
        """Return the columns that match any of the glob patterns, in the table's order.

        A pattern that is the name of a column matches only that column, even if it holds ``*``.
        """
        found: set[str] = set()
        for pattern in patterns:
            if (name := self.find(pattern)) is not None:
                found.add(name)
            else:
                folded_pattern = fold_name(pattern)
                found.update(
                    name for name in self._names if fnmatchcase(fold_name(name), folded_pattern)
                )
        return [name for name in self._names if name in found]
