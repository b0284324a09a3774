"""The fitted map from a bag to the Hilbert space: scaling, views, and the views' weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings import BUILT_IN, ColumnSummaries, Embedding, State
from distreg_dask.core.embeddings.code_check import Probe, code_digest
from distreg_dask.core.hilbert import Coordinates, Embedded, Joint, Vectors
from distreg_dask.core.labels import as_text
from distreg_dask.core.scaling import Scaling, covariates_as_points
from distreg_dask.core.sinkhorn.failures import catch_unconverged, raise_unconverged
from distreg_dask.core.subgroups import ObservedMeans
from distreg_dask.core.subsample import draw, subsample
from distreg_dask.errors import InputError, listing

_LARGEST_SQUARED_NORM = 1e36  # Past this, a squared distance would overflow a float32 tile.
_GROUP_BYTES = 48 << 20


@dataclass(frozen=True, eq=False)
class View:
    """An embedding, with the state that its ``fit`` returned.

    For a user's own embedding, `code` and `probe` record the code that it was fitted with. A
    `raw` view receives only the heavy-tailed columns, without their transform.
    """

    embedding: Embedding
    state: State
    code: str | None = None
    probe: Probe | None = None
    raw: bool = False

    def transform(self, bags: BagArray) -> Embedded:
        """Embed encoded bags, and check that the result has a finite row for each."""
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
        unusable = ~(embedded.squared_norms() < _LARGEST_SQUARED_NORM)
        if unusable.any():
            raise InputError(
                f"The embedding {name!r} of bags {listing(bags.ids[unusable])} is not finite, or "
                "is too large to compute with. Look for extreme values, or standardise."
            )
        return embedded


@dataclass(frozen=True, eq=False)
class Encoder:
    """The scaling of points and of covariates, and the views of a bag by name.

    A bag of more than `max_points` points is subsampled to that many, which are drawn by `seed`.
    The range of the training bags' means is `observed`, unless an earlier release fitted it. That
    plays no part in an embedding.
    """

    points: Scaling
    covariates: Scaling
    views: Mapping[str, View]
    max_points: int | None = None
    seed: int = 0
    observed: ObservedMeans | None = None

    def subset(self, view_names: Iterable[str]) -> Encoder:
        """Return the same encoder with only some of its views."""
        return replace(self, views={name: self.views[name] for name in view_names})

    @property
    def marginal_views(self) -> dict[str, tuple[list[str], list[str]]]:
        """The views whose weights ``auto`` learns, with each coordinate's column and summary."""
        described = {}
        for name, view in self.views.items():
            if isinstance(view.embedding, ColumnSummaries) and name != "embedding":
                encoder = self.raw if view.raw else self
                columns = encoder.points.names, encoder.covariates.names
                described[name] = view.embedding.describe(view.state, *columns)
        return described

    @property
    def raw(self) -> Encoder:
        """The encoder whose scaling the `raw` views use."""
        return replace(self, points=self.points.raw_tails(), covariates=self.covariates.raw_tails())

    def without_marginal_views(self) -> Encoder:
        """Return the same encoder with only the views that are weighed as a whole."""
        marginal = self.marginal_views
        return self.subset(name for name in self.views if name not in marginal)

    def encode(self, bags: BagArray) -> BagArray:
        """Return the bags as embeddings receive them: scaled, and with text one-hot encoded."""
        covariates = self.covariates.encode(self._covariate_points(bags)).points
        columns = zip(self.covariates.names, covariates.T, strict=True)
        return replace(self.points.encode(bags), covariates=dict(columns))

    def subsample(self, bags: BagArray) -> BagArray:
        """Return the bags with only the points that are embedded."""
        if self.max_points is None:
            return bags
        return subsample(bags, self.max_points, self.seed, self._columns)

    def draw(self, bags: BagArray, limits: Array) -> BagArray:
        """Draw up to some `limits` of each bag's points of positive weight."""
        return draw(bags, limits, self.seed, self._columns)

    def embed(self, bags: BagArray) -> dict[str, Embedded]:
        """Compute every view of the bags, neither weighted nor centred."""
        return _concatenate([views for _, views in self.embed_in_groups(bags)])

    def embed_in_groups(self, bags: BagArray) -> Iterator[tuple[Array, dict[str, Embedded]]]:
        """Do as `embed` does, and yield the rows and views of a bounded group of bags at a time.

        Embeddings can be far larger than stored points, as when a column has many categories.
        """
        self.require_same_code()
        bags = self.subsample(bags)

        def work(rows: slice) -> tuple[Array, dict[str, Embedded]]:
            return np.arange(rows.start, rows.stop), self._embed(bags[rows])

        held: list[tuple[Array, dict[str, Embedded]]] = []

        def release() -> tuple[Array, dict[str, Embedded]]:
            rows, views = zip(*held, strict=True)
            held.clear()
            return np.concatenate(rows), _concatenate(views)

        results, nbytes = (catch_unconverged(work, rows) for rows in self.points.cuts(bags)), 0
        for result in raise_unconverged(results):
            held.append(result)
            nbytes += sum(view.nbytes for view in result[1].values())
            if nbytes > _GROUP_BYTES:
                nbytes = 0
                yield release()
        if held:
            yield release()

    def unseen(self, bags: BagArray) -> Counter[tuple[str, str]]:
        """Count each (column, category) that training never saw, in points and covariates."""
        return self.points.unseen(bags) + self.covariates.unseen(self._covariate_points(bags))

    def with_code_checks(self, points: Array, weighted: bool) -> Encoder:
        """Record the code of each view that is not built in, probing it near encoded `points`."""
        views = dict(self.views)
        for name, view in self.views.items():
            if type(view.embedding) not in BUILT_IN:
                probe = Probe.record(partial(self._embed_probe, view), points, weighted)
                views[name] = replace(view, code=code_digest(type(view.embedding)), probe=probe)
        return replace(self, views=views)

    def changed_embeddings(self) -> list[str]:
        """Return the names of the embeddings that no longer behave as when they were fitted."""
        return [
            view.embedding.name
            for view in self.views.values()
            if view.probe and not view.probe.matches(partial(self._embed_probe, view))
        ]

    def require_same_code(self) -> None:
        """Raise `InputError` if an embedding would now put bags somewhere else."""
        if changed := self.changed_embeddings():
            raise InputError(
                f"The embedding {listing(changed)} does not give the values that it gave when it "
                "was fitted, so its code has changed. Fit again, or restore that code. On a "
                "cluster, every worker must run the same code as this process."
            )

    @property
    def _columns(self) -> tuple[str, ...]:
        return (*self.points.numeric, *self.points.levels)

    def _embed_probe(self, view: View, bags: BagArray) -> Array | Embedded:
        covariates = {name: np.linspace(0, 1, len(bags)) for name in self.covariates.names}
        encoded = replace(bags, columns=self.points.names, covariates=covariates)
        return view.embedding.transform(encoded, view.state)

    def _covariate_points(self, bags: BagArray) -> BagArray:
        given = {name: bags.covariates[name] for name in self.covariates.numeric}
        given |= {name: as_text(bags.covariates[name]) for name in self.covariates.levels}
        return covariates_as_points(given, bags.ids)

    def _embed(self, bags: BagArray) -> dict[str, Embedded]:
        kinds = {view.raw for view in self.views.values()}
        encoded = {raw: (self.raw if raw else self).encode(bags) for raw in kinds}
        return {name: view.transform(encoded[view.raw]) for name, view in self.views.items()}


def _concatenate(batches: Sequence[Mapping[str, Embedded]]) -> dict[str, Embedded]:
    groups = {name: [batch[name] for batch in batches] for name in batches[0]}
    return {name: type(group[0]).concatenate(group) for name, group in groups.items()}


@dataclass(frozen=True, eq=False)
class LearnedWeights:
    """What automatic relevance determination has learned from the labels.

    Attributes
    ----------
    scales : (D,) array for each marginal view
        The factor by which each coordinate is multiplied.
    columns : dict
        The columns that matter most, with their shares of the mean squared distance.
    optimism : float
        The ratio of the errors on bags whose labels were withheld to those on the other bags.
    """

    scales: Mapping[str, Array]
    columns: Mapping[str, float]
    optimism: float


@dataclass(frozen=True, eq=False)
class Geometry:
    """The distance between bags: d² is the sum over views of the view's weight times its own d².

    `centres` holds the origin of each view that has coordinates. Measuring from it keeps float32
    accurate, and it is the origin of the linear kernel.
    """

    weights: Mapping[str, float]
    centres: Mapping[str, Array]
    learned: LearnedWeights | None = None

    @property
    def width(self) -> int:
        """The total length of the views that have coordinates."""
        return sum(len(centre) for centre in self.centres.values())

    @property
    def all_coordinates(self) -> bool:
        """Whether every view has coordinates, so that distances are cheap."""
        return self.centres.keys() >= self.weights.keys()

    @property
    def optimism(self) -> float:
        """The factor by which held-out errors are too small, if learned weights saw the labels."""
        return self.learned.optimism if self.learned else 1.0

    def join(self, views: Mapping[str, Embedded], dtype: DTypeLike = np.float64) -> Joint:
        """Centre and weight the views that `Encoder.embed` returned, and combine them."""
        parts = [self.place(name, views[name], dtype) for name in self.weights]
        return Joint.of(parts, list(self.weights.values()))

    def place(self, view_name: str, embedded: Embedded, dtype: DTypeLike = np.float64) -> Embedded:
        """Centre one view, and apply any learned weights of its coordinates."""
        placed = centred(embedded, self.centres.get(view_name), dtype)
        if self.learned and view_name in self.learned.scales and isinstance(placed, Coordinates):
            np.multiply(placed.values, self.learned.scales[view_name], out=placed.values)
        return placed


def centred(embedded: Embedded, centre: Array | None, dtype: DTypeLike = np.float64) -> Embedded:
    """Subtract `centre` from coordinates in float64, and cast. Other embeddings stay unchanged."""
    if not isinstance(embedded, Coordinates) or centre is None:
        return embedded
    out = np.empty(embedded.values.shape, dtype)
    return type(embedded)(np.subtract(embedded.values, centre, out=out, casting="same_kind"))
