"""Everything frozen between a bag and its place in the Hilbert space."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings import Embedding, State
from distreg_dask.core.hilbert import Embedded, Joint, Vectors
from distreg_dask.core.labels import as_text
from distreg_dask.core.scaling import Scaling, covariates_as_points
from distreg_dask.core.sinkhorn.failures import (
    catch_unconverged,
    raise_unconverged,
)
from distreg_dask.core.subsample import subsample
from distreg_dask.errors import InputError, listing


@dataclass(frozen=True, eq=False)
class View:
    """A fitted embedding."""

    embedding: Embedding
    state: State

    def transform(self, bags: BagArray) -> Embedded:
        """Embed encoded bags, and hold the result to the protocol."""
        result = self.embedding.transform(bags, self.state)
        name = self.embedding.name
        if len(result) != len(bags) or (isinstance(result, np.ndarray) and result.ndim != 2):
            raise InputError(
                f"The embedding {name!r} must return an array with a row for each of "
                f"{len(bags):,} bags, not one of shape {getattr(result, 'shape', len(result))}."
            )
        embedded = (
            Vectors(result.astype(np.float64, copy=False))
            if isinstance(result, np.ndarray)
            else result
        )
        # Past this, a squared distance would overflow a float32 tile.
        unusable = ~(embedded.squared_norms() < 1e36)
        if unusable.any():
            raise InputError(
                f"The embedding {name!r} of bags {listing(bags.ids[unusable])} is not finite, or "
                "is too large to compute with. Look for extreme values, or standardise."
            )
        return embedded


@dataclass(frozen=True, eq=False)
class Encoder:
    """The scaling of points and covariates, and the views of a bag by label.

    A bag of more than `max_points` points is seen through that many, drawn by `seed`.
    """

    points: Scaling
    covariates: Scaling
    views: Mapping[str, View]
    max_points: int | None = None
    seed: int = 0

    def subset(self, view_names: Iterable[str]) -> Encoder:
        """The same encoder with only some of its views."""
        return replace(self, views={view_name: self.views[view_name] for view_name in view_names})

    def encode(self, bags: BagArray) -> BagArray:
        """Bags as the embeddings see them."""
        given = self._described(bags)
        columns = zip(self.covariates.names, self.covariates.encode(given).points.T, strict=True)
        return replace(self.points.encode(bags), covariates=dict(columns))

    def embed(self, bags: BagArray) -> dict[str, Embedded]:
        """Every view of the bags, unweighted and uncentred."""
        if self.max_points is not None:
            columns = (*self.points.numeric, *self.points.levels)
            bags = subsample(bags, self.max_points, self.seed, columns)
        results = (catch_unconverged(self._embed, batch) for batch in self.points.batches(bags))
        batches = list(raise_unconverged(results))
        groups = {view_name: [batch[view_name] for batch in batches] for view_name in self.views}
        return {view_name: type(group[0]).concatenate(group) for view_name, group in groups.items()}

    def unseen(self, bags: BagArray) -> Counter[tuple[str, str]]:
        """How often each (column, value) that is not known comes up, in points or covariates."""
        return self.points.unseen(bags) + self.covariates.unseen(self._described(bags))

    def _described(self, bags: BagArray) -> BagArray:
        given = {name: bags.covariates[name] for name in self.covariates.numeric}
        given |= {name: as_text(bags.covariates[name]) for name in self.covariates.levels}
        return covariates_as_points(given, bags.ids)

    def _embed(self, bags: BagArray) -> dict[str, Embedded]:
        encoded = self.encode(bags)
        return {view_name: view.transform(encoded) for view_name, view in self.views.items()}


@dataclass(frozen=True, eq=False)
class Geometry:
    """The distance between bags: d² is the sum over views of ``weights[label] · d²``.

    `centres` holds the origin of each view that is a vector. Measuring from it keeps float32
    accurate, and it is the origin of the linear kernel.
    """

    weights: Mapping[str, float]
    centres: Mapping[str, Array]

    @property
    def width(self) -> int:
        """The length of the views that are vectors, end to end."""
        return sum(len(centre) for centre in self.centres.values())

    def join(self, views: Mapping[str, Embedded], dtype: DTypeLike = np.float64) -> Joint:
        """Centre and weigh what `Encoder.embed` returned."""
        parts = [
            centred(views[view_name], self.centres.get(view_name), dtype)
            for view_name in self.weights
        ]
        return Joint.of(parts, list(self.weights.values()))


def centred(embedded: Embedded, centre: Array | None, dtype: DTypeLike = np.float64) -> Embedded:
    """Vectors measured from `centre` in float64, then cast. Other embeddings are left alone."""
    if not isinstance(embedded, Vectors) or centre is None:
        return embedded
    out = np.empty(embedded.values.shape, dtype)
    return Vectors(np.subtract(embedded.values, centre, out=out, casting="same_kind"))
