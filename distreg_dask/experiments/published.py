"""The authors' mode-counting scores, which are not part of this project."""

import os
from pathlib import Path

import pandas as pd

from distreg_dask.errors import InputError
from distreg_dask.output import PathOrUrl

KEYS = ["embedding", "dim", "max_modes", "bags", "points"]

_NAMES = {"explained_variance": "published", "sd": "published_sd"}


def load(location: PathOrUrl | None) -> pd.DataFrame | None:
    """`KEYS`, ``published`` and ``published_sd``: from a file, else ``$DISTREG_DATA``, or None."""
    if location is None:
        folder = os.environ.get("DISTREG_DATA")
        location = Path(folder or "", "published", "mode_counting.csv")
        if not folder or not location.is_file():
            return None
    kinds = dict.fromkeys(KEYS, int) | {"embedding": str} | dict.fromkeys(_NAMES, float)
    rule = f"Give a CSV file with a row per cell, and the columns {', '.join(kinds)}."
    try:
        table = pd.read_csv(Path(location), usecols=list(kinds), dtype=kinds)
    except (OSError, ValueError) as error:
        raise InputError(f"{location} cannot be read ({error}). {rule}") from None
    if table.duplicated(KEYS).any():
        raise InputError(f"{location} gives a cell twice. {rule}")
    return table.rename(columns=_NAMES)
