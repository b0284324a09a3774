"""One prediction for each group of bags, such as a patient."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import as_text
from distreg_dask.core.table import Table, factorize
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.pipeline.predict.scorer import ScoredBatch


def groups_of(fields: Mapping[str, Array], name: str, ids: Array, rows: Array | slice) -> Array:
    """Return the field `name` at some `rows` as text, or name the bags that have no value."""
    groups = as_text(fields.get(name, np.full(len(ids), np.nan))[rows])
    if len(lacking := ids[rows][groups == ""]):
        raise InputError(
            f"--per-group needs each bag's {name!r}, which is missing for "
            f"{counted(len(lacking), 'bag')} ({listing(lacking)}). Give it as a column of the "
            "points, or with --targets."
        )
    return groups


def by_group(batches: Sequence[ScoredBatch]) -> ScoredBatch:
    """Average the scores of each ``group``, which is as doubtful as its most doubtful bag."""
    rows = Table.stack([batch.rows for batch in batches])
    names, group = factorize(rows["group"])
    n_bags = np.bincount(group)

    def mean(column: Array) -> Array:
        return np.asarray(np.bincount(group, column) / n_bags)

    nearest = np.zeros(len(names))
    np.maximum.at(nearest, group, rows["nearest"])
    joined = Table(
        id=names,
        scores=np.column_stack([mean(column) for column in rows["scores"].T]),
        nearest=nearest,
        effective=1 / mean(1 / rows["effective"]),
        n_bags=n_bags,
        n_points=np.bincount(group, rows["n_points"]),
    )
    if "in_training" in rows:
        joined["in_training"] = mean(rows["in_training"]) > 0
    return ScoredBatch(joined, sum((batch.unseen for batch in batches), Counter[tuple[str, str]]()))
