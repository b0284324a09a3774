"""The errors that distreg expects. Each message names the place, the rule and the fix."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class DistregError(Exception):
    """An expected failure, which the command line prints without a traceback."""


class InputError(DistregError, ValueError):
    """Bad data or a bad setting. Nothing was changed. Commands exit with 2."""


class RunError(DistregError, RuntimeError):
    """A run that could not finish. Finished work is kept. Commands exit with 1."""


class ConvergenceError(RunError):
    """An iterative method did not reach its tolerance."""


class DistregWarning(UserWarning):
    """A result that stands, with something that the user should know."""


def listing(names: Iterable[object], limit: int = 5) -> str:
    """Quote the first few names and count the rest: ``'a', 'b' and 3 more``."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - limit:,} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists the known ones."""
    names = list(known)
    nearest = get_close_matches(name, names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {listing(names, 12)}."


def counted(count: int, noun: str) -> str:
    """``1 bag``, ``2,000 bags``."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def in_bytes(count: float) -> str:
    """``1.5 GB``, ``20.0 kB``."""
    power = sum(count >= 1000**k for k in (2, 3, 4))
    return f"{count / 1000 ** (power + 1):,.1f} {'kMGT'[power]}B"


def without_secrets(text: str) -> str:
    """The text with the user, password and query cut out of every URL in it."""
    text = re.sub(r"(?<=://)([^/\s]*|[^/\s:]*:(?!\d+/)[^\s@]*)@", "", text)
    text = re.sub(r"(https?://[^\s?]*)\?[^\s'\"]*", r"\1", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*", r"\1", text)  # A bare ? is a wildcard.
