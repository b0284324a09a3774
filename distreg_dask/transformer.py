"""Embeddings as a scikit-learn transformer, for use with any other model."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.validation import check_is_fitted

from distreg_dask.artifacts import records
from distreg_dask.base_estimator import (
    BagEstimator,
    accepts_x,
    as_seed,
    custom_embeddings,
    register_embeddings,
)
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.sinkhorn.failures import catch_unconverged, raise_unconverged
from distreg_dask.errors import InputError
from distreg_dask.in_memory import make_study, with_distinct_ids
from distreg_dask.pipeline.embed.bags import warn_of_unseen
from distreg_dask.pipeline.embed.encoders import fit_encoder
from distreg_dask.pipeline.embed.export import as_vectors
from distreg_dask.pipeline.predict.batches import cut
from distreg_dask.pipeline.predict.new_bags import NewBags
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import ReadOptions, Schema, expand, gather
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_dask.settings import Settings
from distreg_storage import MemoryStore


class BagTransformer(TransformerMixin, BagEstimator):  # type: ignore[misc]
    """Turn each bag into a vector, so that Euclidean distance is the embedding's distance.

    These are the vectors that `DistributionRegressor` uses, given the same parameters.

    Parameters
    ----------
    embedding : str or Embedding, default "sliced"
        An embedding or its name. It must give vectors, which rules out ``"auto"`` and ``"exact"``.
    standardize : bool, default True
        Z-score the numeric columns, with every bag weighing the same.
    random_state : int, RandomState or None, default 0
        The seed of the embedding.

    Attributes
    ----------
    encoder_ : Encoder
        The fitted scaling and embedding.
    n_features_in_ : int
        The number of columns of the points.

    Examples
    --------
    >>> import numpy as np
    >>> from distreg_dask import BagTransformer, MeanEmbedding
    >>> bags = np.random.default_rng(0).normal(size=(5, 30, 2))
    >>> BagTransformer(MeanEmbedding(n_features=16)).fit_transform(bags).shape
    (5, 16)
    """

    __metadata_request__transform: ClassVar[dict[str, Any]] = {"bags": UNUSED}

    def __init__(
        self, embedding: Any = "sliced", standardize: bool = True, random_state: Any = 0
    ) -> None:
        self.embedding = embedding
        self.standardize = standardize
        self.random_state = random_state

    @accepts_x
    def fit(self, bags: Any, y: Any = None) -> Self:
        """Fit the scaling and the embedding to some bags.

        Parameters
        ----------
        bags : Bags, list of (N_i, d) arrays, or (n, N, d) array
            The training bags. Their covariates are not used.
        y : None
            Not used. It is accepted so that the transformer works in a pipeline.

        Returns
        -------
        self

        Examples
        --------
        >>> BagTransformer().fit([[0.0, 0.2], [2.0, 2.5]]).n_features_in_
        1
        """
        seed = as_seed(self.random_state)
        settings = Settings.from_keywords(
            self.embedding, standardize=self.standardize, random_state=seed
        )
        if settings.embedding.embedding is None:
            raise InputError(
                "'auto' chooses by the labels, which a transformer does not use. Name an "
                "embedding, such as 'sliced'."
            )
        run, catalog = make_study(_without_covariates(bags))
        self.encoder_ = fit_encoder(run, catalog, np.arange(len(catalog)), settings.embedding)
        self._schema = catalog.roles
        self.n_features_in_ = len(catalog.roles.features)
        return self

    def transform(self, bags: Any) -> Array:
        """Embed bags as vectors.

        Parameters
        ----------
        bags : Bags, list of (N_i, d) arrays, or (n, N, d) array
            Bags with the same columns as the training bags.

        Returns
        -------
        (n, D) float64 array
            A vector for each bag.

        Examples
        --------
        >>> from distreg_dask import MeanEmbedding
        >>> transformer = BagTransformer(MeanEmbedding(n_features=16)).fit([[0.0, 0.2], [2.0, 2.5]])
        >>> transformer.transform([[1.0, 1.5, 1.7]]).shape
        (1, 16)
        """
        check_is_fitted(self)
        run, options = Run(MemoryStore(), ThreadExecutor()), ReadOptions()
        given = _without_covariates(bags)
        with gather(expand([given]), options, self._schema) as intake:
            new_bags = NewBags.of(intake, self._schema, options, self.encoder_.covariates)
            cuts = cut(new_bags.sizes, self._schema, 2 * run.executor.slots)
            batches = (batch.read(run.store) for batch in new_bags.batches(intake.take, cuts, ()))
            views = list(
                raise_unconverged(
                    run.executor.map(partial(catch_unconverged, self.encoder_.embed), batches)
                )
            )
        warn_of_unseen(run, self.encoder_.unseen(given))
        return np.concatenate([as_vectors(view, {"embedding": 1.0}) for view in views])

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the vectors' coordinates after the embedding, as ``sliced0``, ``sliced1`` and so on.

        Parameters
        ----------
        input_features : None
            Not used. It is accepted so that the transformer works in a pipeline.

        Returns
        -------
        (D,) array of str

        Examples
        --------
        >>> from distreg_dask import MeanEmbedding
        >>> transformer = BagTransformer(MeanEmbedding(n_features=2)).fit([[0.0, 0.2], [2.0, 2.5]])
        >>> transformer.get_feature_names_out().tolist()
        ['mean0', 'mean1']
        """
        check_is_fitted(self)
        view, columns = self.encoder_.views["embedding"], tuple(self.encoder_.points.names)
        points = np.random.default_rng(0).normal(size=(8, len(columns)))
        bag = BagArray(points, np.array([0, len(points)]), np.array([""], object), columns=columns)
        width = as_vectors({"embedding": view.transform(bag)}, {"embedding": 1.0}).shape[1]
        return np.array([f"{view.embedding.name}{index}" for index in range(width)], object)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if "encoder_" in state:
            state["_schema"] = self._schema.to_json()
            state["_encoder_record"] = records.describe_encoder(state.pop("encoder_"))
            state["_custom_embeddings"] = custom_embeddings(self.encoder_)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_encoder_record" in state:
            register_embeddings(state.pop("_custom_embeddings"))
            state["_schema"] = Schema.from_json(state["_schema"])
            state["encoder_"] = records.restore_encoder(*state.pop("_encoder_record"))
        super().__setstate__(state)


def _without_covariates(data: Any) -> BagArray:
    return replace(with_distinct_ids(data), covariates={})
