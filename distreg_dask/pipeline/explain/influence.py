"""The part of an explanation that runs on the workers: the influences of a batch of bags' points.

The chain rule is taken backwards: from the scores to the distances, from those to each view's
embedding, and from that to the points. So the cost is a small multiple of a prediction's.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from distreg_dask.core.arrays import Array, batches
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings import ExactMeanEmbedding
from distreg_dask.core.encoder import View
from distreg_dask.core.hilbert import Coordinates, Embedded
from distreg_dask.core.influence.gradient import ViewGradients
from distreg_dask.core.influence.probe import probe, supplies_derivative
from distreg_dask.core.local import Patches
from distreg_dask.core.sinkhorn.failures import catch_unconverged, raise_unconverged
from distreg_dask.errors import InputError
from distreg_dask.pipeline.predict.scorer import TILE_SIDE, Scorer, bags_at_once

_POINT_NUMBERS = 1 << 22  # The encoded numbers, or influences, of the bags that are taken together.


@dataclass(frozen=True, eq=False)
class Influences:
    """The (n, width) `predicted` numbers and probabilities, and their (P, width) derivatives."""

    predicted: Array
    values: Array


def influences(scorer: Scorer, bags: BagArray) -> Influences:
    """Return the influence of every point, including those that the embedding does not see."""
    model, encoder = scorer.model, scorer.model.space.encoder
    outputs, width = model.outcomes.contrasts().shape[::-1]
    # A tile of distances comes with its slopes, and with a tile of weights for each output.
    at_once = max(1, bags_at_once(model) // (outputs + 2))
    numbers = outputs + (0 if model.space.geometry.all_coordinates else len(encoder.points.names))
    costs = np.maximum(bags.sizes * numbers, -(-_POINT_NUMBERS // at_once))
    result = Influences(np.empty((len(bags), width)), np.empty((len(bags.points), width)))

    def explain(cut: slice) -> None:
        drawn = encoder.subsample(bags[cut])
        for rows, views in encoder.embed_in_groups(drawn):
            first, stop = cut.start + rows[0], cut.start + rows[-1] + 1
            group = bags[first:stop]
            scores, changes = _of_contrasts(scorer, group, drawn[rows], views)
            centres = np.add.reduceat(changes * group.shares()[:, None], group.offsets[:-1])
            changes -= centres.repeat(group.sizes, axis=0)
            points = slice(bags.offsets[first], bags.offsets[stop])
            result.predicted[first:stop] = model.outcomes.calibrated(scores)
            result.values[points] = model.outcomes.derivatives(scores, changes, group.sizes)

    list(
        raise_unconverged(catch_unconverged(explain, cut) for cut in batches(costs, _POINT_NUMBERS))
    )
    return result


def _of_contrasts(
    scorer: Scorer, bags: BagArray, drawn: BagArray, views: Mapping[str, Embedded]
) -> tuple[Array, Array]:
    """Return the bags' scores, and their contrasts' derivatives. `drawn` is what was embedded."""
    model, encoder = scorer.model, scorer.model.space.encoder
    everything, contrasts = replace(bags, weights=None), model.outcomes.contrasts()
    used = {
        name: encoder.views[name] for name, weight in model.space.geometry.weights.items() if weight
    }
    exact = [name for name, view in used.items() if _is_exact(view, views[name])]
    at = dict.fromkeys(exact, encoder.encode(everything)) if exact else {}
    sums = ViewGradients(
        encoder, model.space.geometry, views, scorer.first_block(), contrasts.shape[1], at
    )
    scores = _add_locally(scorer, sums, model.patches) if model.patches else _add(scorer, sums)
    gradients, changes = sums.by_view(), np.zeros((len(bags.points), contrasts.shape[1]))
    sees_all = len(drawn.points) == len(bags.points) and bags.point_weights().all()
    for cut in encoder.points.cuts(bags):
        points = slice(bags.offsets[cut.start], bags.offsets[cut.stop])
        for raw in {view.raw for view in used.values()}:
            encode = (encoder.raw if raw else encoder).encode
            seen = encode(drawn[cut])
            every = seen if sees_all else encode(everything[cut])
            for name, view in used.items():
                if view.raw != raw:
                    continue
                if name in gradients and supplies_derivative(view.embedding):
                    gradient = gradients[name][points if name in exact else cut]
                    changes[points] += _derivative(view, seen, gradient, every)
                    continue
                for index, row in enumerate(range(cut.start, cut.stop)):
                    function = (
                        partial(_linearised, view, gradients[name][row])
                        if name in gradients
                        else partial(_rescored, scorer, views, name, row)
                    )
                    own = slice(bags.offsets[row], bags.offsets[row + 1])
                    changes[own] += probe(function, seen[index : index + 1], every[index])
    return scores, changes


def _is_exact(view: View, embedded: Embedded) -> bool:
    """Return whether a view keeps the encoded points themselves."""
    is_built_in = type(view.embedding).transform is ExactMeanEmbedding.transform
    return is_built_in and not isinstance(embedded, Coordinates)


def _add(scorer: Scorer, sums: ViewGradients) -> Array:
    """Add the gradients of the contrasts, and return the scores."""
    model, count = scorer.model, len(sums.bags)
    scores, contrasts = np.tile(model.intercept, (count, 1)), model.outcomes.contrasts()
    for others, coefficients in scorer.blocks():
        terms = np.arange(count), others, np.ones(count), coefficients @ contrasts
        scores += sums.add_kernel(model.kernel, *terms) @ coefficients
    return scores


def _add_locally(scorer: Scorer, sums: ViewGradients, patches: Patches) -> Array:
    """Do as `_add` does. Both the patches' scores and their shares change with the bag."""
    model, contrasts, pivots = scorer.model, scorer.model.outcomes.contrasts(), scorer.pivot_bags()
    distances = sums.bags.squared_distances(pivots, np.float64)
    covering = list(patches.partition.cover(distances))
    own = {patch: np.tile(patches.intercepts[patch], (len(rows), 1)) for patch, rows, _ in covering}
    entries = TILE_SIDE**2 // (contrasts.shape[1] + 2)
    for (patch, rows, shares), others, coefficients in scorer.patch_blocks(covering, entries):
        kernel = sums.add_kernel(model.kernel, rows, others, shares, coefficients @ contrasts)
        own[patch] += kernel @ coefficients
    scores = np.zeros((len(distances), len(contrasts)))
    for patch, rows, shares in covering:
        scores[rows] += shares[:, None] * own[patch]
    slopes = patches.partition.slopes(
        distances, {p: values @ contrasts for p, values in own.items()}
    )
    sums.add(np.arange(len(distances)), pivots, slopes)
    return scores


def _derivative(view: View, bags: BagArray, gradient: Array, at: BagArray) -> Array:
    """Call an embedding's derivative, and check that it has a finite row for each point."""
    result = np.asarray(view.embedding.derivative(bags, view.state, gradient, at))  # type: ignore[attr-defined]
    if (
        result.shape != (shape := (len(at.points), gradient.shape[1]))
        or not np.isfinite(result).all()
    ):
        raise InputError(
            f"The derivative of the embedding {view.embedding.name!r} must be a finite array of "
            f"shape {shape}, with a row for each point. It has shape {result.shape}. Correct it, "
            "or remove the method so that the embedding is probed."
        )
    return result


def _linearised(view: View, gradient: Array, bags: BagArray) -> Array:
    embedded = view.transform(bags)
    assert isinstance(embedded, Coordinates)
    return np.asarray(embedded.values @ gradient.T)


def _rescored(
    scorer: Scorer, views: Mapping[str, Embedded], name: str, row: int, bags: BagArray
) -> Array:
    """Return the contrasts of the bag at a `row`, if one view were that of each of some `bags`."""
    model, same = scorer.model, np.full(len(bags), row)
    altered = {key: embedded[same] for key, embedded in views.items()}
    altered[name] = model.space.encoder.views[name].transform(bags)
    return np.asarray(scorer.score_views(altered)["scores"] @ model.outcomes.contrasts())
