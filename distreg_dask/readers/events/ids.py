"""Composite ids, such as ``EWR/UA/2013-01-05``, whose parts are joined by slashes."""

from collections.abc import Iterable, Sequence

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.table import Table
from distreg_dask.readers.events.times import Clock


def join_ids(parts: Sequence[tuple[Array, Sequence[str]]]) -> tuple[Array, list[str]]:
    """Join some columns, each given as codes into its texts, and return the ids in that form."""
    codes = np.zeros(len(parts[0][0]), np.int64)
    for own, texts in parts:
        _, first, codes = np.unique(
            codes * len(texts) + own, return_index=True, return_inverse=True
        )
    columns = [np.array([*map(_escape, texts)], object)[own[first]] for own, texts in parts]
    return codes, ["/".join(row) for row in zip(*columns, strict=True)]


def split_ids(ids: Array, names: Sequence[str]) -> Table:
    """Return a column of text for each of the ids' parts, which have these `names`."""
    rows = [bag.split("/") for bag in ids.tolist()] if names else []
    return Table(
        (name, np.array([_unescape(row[place]) for row in rows], object))
        for place, name in enumerate(names)
    )


def window_starts(ids: Iterable[str]) -> Array:
    """Return the time with which each id of a window ends, or NaN if it ends with none."""
    return Clock().parse([bag.rpartition("/")[2] for bag in ids])


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("/", "%2F")


def _unescape(text: str) -> str:
    return text.replace("%2F", "/").replace("%25", "%")
