"""Finding columns by name, whatever their letter case and spacing."""

import re
import unicodedata
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache

from distreg_dask.errors import InputError, listing, suggestion

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))


def tidy(text: str) -> str:
    """Text without the differences that cannot be seen: outer spaces and Unicode forms."""
    if text.isascii():
        return text.strip()
    return unicodedata.normalize("NFC", text).translate(_INVISIBLE).replace("\xa0", " ").strip()


@lru_cache(maxsize=2**16)
def folded(name: str) -> str:
    """The form in which two spellings of a column's name are equal."""
    return re.sub(r"[\s_]+", " ", tidy(name).casefold())


class Names:
    """The columns of one table, which messages call `label`."""

    def __init__(self, names: Iterable[str], label: str) -> None:
        self._names = dict.fromkeys(names)
        self._label = label

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self._names:
            spellings.setdefault(folded(name), []).append(name)
        return spellings

    def find(self, name: str) -> str | None:
        """The column with exactly this name, or else with another spelling of it."""
        if name in self._names:
            return name
        found = self._spellings.get(folded(name), [])
        if len(found) > 1:
            raise InputError(
                f"{self._label}: {name!r} could be any of {listing(found)}. Spell it exactly."
            )
        return found[0] if found else None

    def require(self, name: str, role: str) -> str:
        """Like `find`, for a column that must be there to serve as `role`."""
        found = self.find(name)
        if found is None:
            raise InputError(
                f"{self._label} has no column {name!r} ({role}). {suggestion(name, self._names)}"
            )
        return found

    def matching(self, *patterns: str) -> list[str]:
        """The columns that any of the patterns covers. A column's own name is not a pattern."""
        found: set[str] = set()
        for pattern in patterns:
            if (name := self.find(pattern)) is not None:
                found.add(name)
            else:
                shape = folded(pattern)
                found.update(name for name in self._names if fnmatchcase(folded(name), shape))
        return [name for name in self._names if name in found]
