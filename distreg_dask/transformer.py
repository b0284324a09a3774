"""Embeddings as a scikit-learn transformer, for use with any other model."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.sinkhorn.failures import catch_unconverged, raise_unconverged
from distreg_dask.errors import InputError
from distreg_dask.estimator import BagEstimator, seed_of
from distreg_dask.in_memory import distinct, study_of
from distreg_dask.pipeline.embed.bags import warn_of_unseen
from distreg_dask.pipeline.embed.encoders import fit_encoder
from distreg_dask.pipeline.embed.export import as_vectors
from distreg_dask.pipeline.predict.new_bags import NewBags
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import ReadOptions, expand, gather
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_dask.settings import Settings
from distreg_storage import MemoryStore


class BagTransformer(TransformerMixin, BagEstimator):  # type: ignore[misc]
    """Turn each bag into a vector, so that Euclidean distance is the embedding's distance.

    These are the vectors that `DistributionRegressor` uses, given the same parameters.

    Parameters
    ----------
    embedding : a name or an `Embedding`
    standardize : z-score the numeric columns, with every bag weighing the same
    random_state : seeds the embedding
    """

    def __init__(
        self, embedding: Any = "sliced", standardize: bool = True, random_state: Any = 0
    ) -> None:
        self.embedding = embedding
        self.standardize = standardize
        self.random_state = random_state

    def fit(self, bags: Any, y: Any = None) -> Self:
        """Freeze the scaling and the embedding, on `BagArray` or a list of (N_i, d) arrays."""
        seed = seed_of(self.random_state)
        settings = Settings.from_keywords(
            self.embedding, standardize=self.standardize, random_state=seed
        )
        if settings.embedding.embedding is None:
            raise InputError(
                "'auto' chooses by the labels, which a transformer does not use. Name an "
                "embedding, such as 'sliced'."
            )
        run, catalog = study_of(_without_covariates(bags))
        self._schema = catalog.roles
        self.encoder_ = fit_encoder(run, catalog, np.arange(len(catalog)), settings.embedding)
        self.n_features_in_ = len(catalog.roles.features)
        return self

    def transform(self, bags: Any) -> Array:
        """The (n, D) float64 vectors."""
        check_is_fitted(self)
        run, options = Run(MemoryStore(), ThreadExecutor()), ReadOptions()
        given = _without_covariates(bags)
        with gather(expand([given]), options, self._schema) as intake:
            incoming = NewBags.of(intake, self._schema, options, self.encoder_.covariates)
            batches = incoming.read(incoming.cuts(self._schema, 2 * run.executor.slots), ())
            views = list(
                raise_unconverged(
                    run.executor.map(partial(catch_unconverged, self.encoder_.embed), batches)
                )
            )
        warn_of_unseen(run, self.encoder_.unseen(given))
        return np.concatenate([as_vectors(view, {"embedding": 1.0}) for view in views])


def _without_covariates(data: Any) -> BagArray:
    return replace(distinct(data), covariates={})
