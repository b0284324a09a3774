"""The coordinates of bags on the report's map."""

from __future__ import annotations

import numpy as np
import scipy.linalg

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.pipeline.embed.bags import embed_in_space
from distreg_dask.pipeline.run import Run


def project_bags(
    run: Run, catalog: Catalog, model: Model, catalog_rows: Array
) -> tuple[Array, float]:
    """Project some bags onto a plane, by classical multidimensional scaling of their distances.

    Returns
    -------
    coordinates : (n, 2) array
    explained : float
        The share of the model's squared distances between the bags that the plane preserves.
    """
    embedding_index = embed_in_space(run, catalog, model.space, np.sort(catalog_rows))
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
