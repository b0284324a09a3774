"""What the report has to compute, all of it on bounded samples."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from distreg_dask.analysis.advise import Advice, advise
from distreg_dask.analysis.evaluate import CrossValidation, Evaluation
from distreg_dask.analysis.splits import make_split
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError
from distreg_dask.pipeline.embed.bags import embed
from distreg_dask.pipeline.fit.driver import labels_of, settings_of
from distreg_dask.pipeline.run import Run

_FOLDS = 5
_MOST_BAGS = 1000
_MOST_POINTS = 10_000_000
_FEWEST_BAGS = 100


@dataclass(frozen=True)
class Findings:
    """A model's settings, tried afresh on the study's `n_labelled` bags or a sample of them.

    If that cannot be done, `obstacle` says why.
    """

    n_labelled: int = 0
    evaluation: Evaluation | None = None
    advice: Advice | None = None
    obstacle: str = ""


def investigate(run: Run, catalog: Catalog, model: Model) -> Findings:
    """Cross-validate with importances, and measure the advice."""
    asked = settings_of(run.store, model)
    targets = {"target": tuple(target.name for target in model.targets)}
    settings = asked.model_copy(update={"regression": asked.regression.model_copy(update=targets)})
    try:
        labels = labels_of(catalog, settings)
        order = in_random_order(catalog, np.flatnonzero(labels.labelled), 0)[:_MOST_BAGS]
        affordable = int(np.searchsorted(np.cumsum(catalog.bags["size"][order]), _MOST_POINTS))
        rows = np.sort(order[: max(affordable, _FEWEST_BAGS)])
        sample = catalog.subset(rows), labels[rows]
        split = make_split(run, *sample, min(_FOLDS, len(rows)), None, None, 0)
    except InputError as error:
        return Findings(obstacle=str(error))
    evaluation = CrossValidation(run, *sample, settings, split).judge(importance=True)
    return Findings(int(labels.labelled.sum()), evaluation, advise(run, settings))


def flatten(run: Run, catalog: Catalog, model: Model, catalog_rows: Array) -> tuple[Array, float]:
    """Classical scaling of the model's distances between some bags.

    Returns their (n, 2) places on a map, and the share of the squared distances that it shows.
    """
    embedding_index = embed(run, catalog, model.space.encoder, np.sort(catalog_rows))
    bags = model.space.geometry.join(
        embedding_index.block(catalog.bag_keys[catalog_rows]).read(run.store)
    )
    products = bags.squared_distances(bags, np.float64) / -2
    products -= products.mean(axis=0)
    products -= products.mean(axis=1, keepdims=True)
    count, total = len(catalog_rows), float(np.trace(products))
    values, vectors = scipy.linalg.eigh(products, subset_by_index=[count - 2, count - 1])
    values = values.clip(min=0)
    return (vectors * values**0.5)[:, ::-1], float(values.sum() / total) if total > 0 else 1.0
