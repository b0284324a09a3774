"""Everything frozen between a bag and its place in the Hilbert space."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import Bags
from distreg_dask.core.embeddings import Embedding, State, UnsettledBags
from distreg_dask.core.hilbert import Embedded, Joint, Vectors
from distreg_dask.core.labels import as_text
from distreg_dask.core.scaling import Scaling, covariates_as_points
from distreg_dask.core.subsample import subsample
from distreg_dask.errors import InputError, listing

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class View:
    """A fitted embedding."""

    embedding: Embedding
    state: State

    def transform(self, bags: Bags) -> Embedded:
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

    def keeping(self, labels: Iterable[str]) -> Encoder:
        """The same encoder with only some of its views."""
        return replace(self, views={label: self.views[label] for label in labels})

    def encode(self, bags: Bags) -> Bags:
        """Bags as the embeddings see them."""
        given = self._described(bags)
        columns = zip(self.covariates.names, self.covariates.encode(given).points.T, strict=True)
        return replace(self.points.encode(bags), covariates=dict(columns))

    def embed(self, bags: Bags) -> dict[str, Embedded]:
        """Every view of the bags, unweighted and uncentred."""
        if self.max_points is not None:
            columns = (*self.points.numeric, *self.points.levels)
            bags = subsample(bags, self.max_points, self.seed, columns)
        results = (deferring(self._embed, batch) for batch in self.points.batches(bags))
        batches = list(all_settled(results))
        groups = {label: [batch[label] for batch in batches] for label in self.views}
        return {label: type(group[0]).concatenate(group) for label, group in groups.items()}

    def unseen(self, bags: Bags) -> Counter[tuple[str, str]]:
        """How often each (column, value) that is not known comes up, in points or covariates."""
        return self.points.unseen(bags) + self.covariates.unseen(self._described(bags))

    def _described(self, bags: Bags) -> Bags:
        given = {name: bags.covariates[name] for name in self.covariates.numeric}
        given |= {name: as_text(bags.covariates[name]) for name in self.covariates.levels}
        return covariates_as_points(given, bags.ids)

    def _embed(self, bags: Bags) -> dict[str, Embedded]:
        encoded = self.encode(bags)
        return {label: view.transform(encoded) for label, view in self.views.items()}


def deferring(work: Callable[[Item], Result], item: Item) -> Result | UnsettledBags:
    """``work(item)``, or the error about its unsettled bags, to be raised by `all_settled`."""
    try:
        return work(item)
    except UnsettledBags as error:
        return error


def all_settled(results: Iterable[Result | UnsettledBags]) -> Iterator[Result]:
    """Yield the results, and then raise one error that counts and names every unsettled bag."""
    errors = []
    for result in results:
        if isinstance(result, UnsettledBags):
            errors.append(result)
        else:
            yield result
    if errors:
        ids = [name for error in errors for name in error.ids]
        raise UnsettledBags(ids, errors[0].epsilon, errors[0].max_iterations)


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
        parts = [centred(views[label], self.centres.get(label), dtype) for label in self.weights]
        return Joint.of(parts, list(self.weights.values()))


def centred(embedded: Embedded, centre: Array | None, dtype: DTypeLike = np.float64) -> Embedded:
    """Vectors measured from `centre` in float64, then cast. Other embeddings are left alone."""
    if not isinstance(embedded, Vectors) or centre is None:
        return embedded
    out = np.empty(embedded.values.shape, dtype)
    return Vectors(np.subtract(embedded.values, centre, out=out, casting="same_kind"))
