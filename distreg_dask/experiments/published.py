"""The authors' mode-counting scores, which are not part of this project."""

import os
from pathlib import Path

import pandas as pd

from distreg_dask.errors import InputError
from distreg_dask.output import PathOrUrl

KEYS = ["embedding", "dim", "max_modes", "bags", "points"]

_RENAMED_COLUMNS = {"explained_variance": "published", "sd": "published_sd"}


def load(location: PathOrUrl | None) -> pd.DataFrame | None:
    """Read the published scores from `location`, or by default from under ``$DISTREG_DATA``.

    The frame has the columns `KEYS`, ``published`` and ``published_sd``. The result is None if no
    location is given and the default file does not exist.
    """
    if location is None:
        folder = os.environ.get("DISTREG_DATA")
        location = Path(folder or "", "published", "mode_counting.csv")
        if not folder or not location.is_file():
            return None
    dtypes = dict.fromkeys(KEYS, int) | {"embedding": str} | dict.fromkeys(_RENAMED_COLUMNS, float)
    rule = f"Give a CSV file with a row per cell, and the columns {', '.join(dtypes)}."
    try:
        table = pd.read_csv(Path(location), usecols=list(dtypes), dtype=dtypes)
    except (OSError, ValueError) as error:
        raise InputError(f"{location} cannot be read ({error}). {rule}") from None
    if table.duplicated(KEYS).any():
        raise InputError(f"{location} gives a cell twice. {rule}")
    return table.rename(columns=_RENAMED_COLUMNS)
