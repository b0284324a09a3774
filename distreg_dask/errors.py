"""The expected errors, whose messages name the place, the rule and the fix, and their wording."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class DistregError(Exception):
    """The base of all expected errors. The command line prints these without a traceback.

    Examples
    --------
    >>> from distreg_dask import DistregError, Study
    >>> try:
    ...     Study("absent").status()
    ... except DistregError as error:
    ...     print(error)  # doctest: +ELLIPSIS
    There is no study at ...
    """


class InputError(DistregError, ValueError):
    """The data or a setting is not valid, and nothing was changed. Commands exit with 2.

    Examples
    --------
    >>> from distreg_dask import InputError, Study
    >>> try:
    ...     Study("study").fit(rigde=0.01)
    ... except InputError as error:
    ...     print(error)  # doctest: +ELLIPSIS
    There is no setting ...rigde...
    """


class RunError(DistregError, RuntimeError):
    """A run could not finish, and the work that it did finish is kept. Commands exit with 1.

    Examples
    --------
    >>> from distreg_dask import ConvergenceError, RunError
    >>> issubclass(ConvergenceError, RunError), issubclass(RunError, RuntimeError)
    (True, True)
    """


class ConvergenceError(RunError):
    """The solver, or Sinkhorn's iteration for some bags, did not reach its tolerance.

    Examples
    --------
    >>> from distreg_dask import ConvergenceError, Study
    >>> study = Study("study")
    >>> _ = study.simulate("modes", bags=20, points=20)
    >>> try:
    ...     study.fit("sliced", ridge=1e-3, max_iterations=1, preconditioner_rank=0)
    ... except ConvergenceError:
    ...     print("No model was made.")
    No model was made.
    """


class DistregWarning(UserWarning):
    """The result is valid, but there is something about it that the user should know.

    Examples
    --------
    To treat these warnings as errors:

    >>> import warnings
    >>> from distreg_dask import Bags, DistregWarning
    >>> with warnings.catch_warnings(action="error", category=DistregWarning):
    ...     bags = Bags.from_arrays([[0.1, 0.4], [2.0]])
    """


def listing(names: Iterable[object], limit: int = 5) -> str:
    """Quote the first `limit` names and count the rest, as in ``'a', 'b' and 3 more``."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - limit:,} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known name nearest to `name`, or else lists them."""
    names = list(known)
    nearest = get_close_matches(name, names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {listing(names, 12)}."


def counted(count: int, noun: str) -> str:
    """Format a count with its noun in the singular or plural: ``1 bag``, ``2,000 bags``."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def in_bytes(count: float) -> str:
    """Format a number of bytes in decimal units: ``1.5 GB``, ``20.0 kB``."""
    power = sum(count >= 1000**k for k in (2, 3, 4))
    return f"{count / 1000 ** (power + 1):,.1f} {'kMGT'[power]}B"


def without_secrets(text: str) -> str:
    """Return the text with the user, password and query removed from every URL in it.

    The container in ``abfss://container@account`` is part of the address, and stays.
    """
    text = re.sub(
        r"(\b(?:abfss?|wasbs?|az|oci)://[\w$-]+@)(?![^/\s]*@)"
        r"|(?<=://)(?:[^/\s]*|[^/\s:]*:(?!\d+/)[^\s@]*)@",
        r"\1",
        text,
    )
    text = re.sub(r"(https?://[^\s?]*)\?[^\s'\"]*", r"\1", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*", r"\1", text)  # A bare ? is a wildcard.
