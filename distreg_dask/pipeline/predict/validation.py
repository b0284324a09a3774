"""Validation of a model that came from a file.

Checksums show that a file is as its author wrote it, not that it is safe to use. Compiled
loops do not check their indices, so every array that reaches one must have the shape it expects.
"""

from collections.abc import Callable, Mapping

import numpy as np

from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.embeddings import BUILT_IN, State
from distreg_dask.core.hilbert import COORDINATE_ARRAYS
from distreg_dask.core.kernels import KERNELS
from distreg_dask.core.labels import TRANSFORMS
from distreg_dask.core.local import Patches
from distreg_dask.core.metrics.intervals import Intervals
from distreg_dask.core.table import is_sorted
from distreg_dask.core.tails import TailTransform
from distreg_storage import Store

_MOST_CELLS = 1 << 24


def validate_model(store: Store, model: Model) -> None:
    """Raise `ValueError` at the first array that does not fit the rest."""
    encoder, centres = model.space.encoder, model.space.geometry.centres
    for scaling in (encoder.points, encoder.covariates):
        for array in (scaling.mean, scaling.shift, scaling.scale):
            _require("scaling", _is_real(array, len(scaling.numeric)))
        if scaling.tails:
            _validate_tails(scaling.tails, len(scaling.numeric))
    width = sum(target.width for target in model.targets)
    _require("target's transform", all(t.transform in TRANSFORMS for t in model.targets))
    _require("intercept", _is_real(model.intercept, width))
    if model.patches:
        _validate_patches(model.patches, len(model.bag_keys), width)
    weighted = model.patches.members if model.patches else model.bag_keys
    _require("coefficients", _is_real(model.coefficients, len(weighted), width))
    for each in model.outcomes.calibrations:
        if isinstance(each, Intervals):
            _require(
                "intervals", _is_real(each.log_scales, len(each.knots)) and is_sorted(each.knots)
            )
            _require(
                "intervals", len(each.knots) > 0 and len(each.weights) in (0, len(each.scores))
            )
    _require("kernel", model.kernel.name in KERNELS and 0 < model.kernel.length_scale < np.inf)
    _require(
        "views",
        len(encoder.views) > 0
        and encoder.views.keys()
        == model.space.geometry.weights.keys()
        == model.space.folders.keys(),
    )

    dim = len(encoder.points.names)
    if encoder.observed:
        _require("scaling", all(_is_real(ends, dim) for ends in vars(encoder.observed).values()))
    for view_name, (columns, _) in encoder.marginal_views.items():
        learned = model.space.geometry.learned
        scales = learned.scales.get(view_name) if learned else None
        _require("columns' weights", scales is not None and _is_real(scales, len(columns)))
        _require("embedding's width", len(centres.get(view_name, ())) == len(columns))
    for view_name, folder in model.space.folders.items():
        if type(encoder.views[view_name].embedding) in BUILT_IN:
            _validate_state(encoder.views[view_name].state, dim)
            _validate_width(encoder.views[view_name].state, centres.get(view_name))
        if (probe := encoder.views[view_name].probe) is not None:
            _require("probe", type(encoder.views[view_name].embedding) not in BUILT_IN)
            _require("probe", probe.has_shape(dim))
        for key in store.children(folder):
            count = sum(length for _, length in (store.attributes(key) or {})["runs"])
            _require("embeddings", _is_piece(store.get(key), count, dim, centres.get(view_name)))


def _validate_patches(patches: Patches, n_support: int, width: int) -> None:
    tree, count, offsets = patches.partition, len(patches), patches.offsets
    _require("partition", _is_real(tree.directions, count - 1, len(patches.pivots)))
    _require("partition", _is_real(tree.bands, count - 1, 2) and (np.diff(tree.bands) > 0).all())
    # Each patch and each later cut is the child of one earlier cut, so every walk ends.
    nodes = np.r_[-count:0, 1 : count - 1] if count > 1 else []
    is_later = (tree.children < 0) | (tree.children > np.arange(count - 1)[:, None])
    _require("partition", tree.children.dtype.kind == "i" and tree.children.shape[1:] == (2,))
    _require("partition", np.array_equal(np.sort(tree.children, None), nodes) and is_later.all())
    _require("intercept", _is_real(patches.intercepts, count, width))
    for places in (patches.pivots, patches.members):
        _require("patches", places.dtype.kind == "i" and places.ndim == 1 and len(places) > 0)
        _require("patches", 0 <= places.min() <= places.max() < n_support)
    _require("patches", offsets.dtype.kind == "i" and offsets.shape == (count + 1,))
    _require("patches", (offsets[0], offsets[-1]) == (0, len(patches.members)))
    _require("patches", is_sorted(offsets))
    _require("patches", all(map(is_sorted, np.split(patches.members, offsets[1:-1]))))


def _validate_tails(tails: TailTransform, n_numeric: int) -> None:
    columns, *parameters = vars(tails).values()
    _require(
        "scaling", columns.dtype.kind == "i" and np.isin(columns, range(n_numeric)).all().item()
    )
    _require("scaling", all(_is_real(array, len(columns)) for array in parameters))


def _validate_state(state: State, dim: int) -> None:
    def rows(array: Array) -> bool:
        return _is_real(array, len(array), dim) and len(array) > 0

    def positive(array: Array) -> bool:
        return _is_real(array) and bool(array > 0)

    def count(array: Array) -> bool:
        return array.shape == () and array.dtype.kind == "i" and 0 < array.item() <= _MOST_CELLS

    rules: dict[str, Callable[[Array], bool]] = {
        "directions": rows,
        "components": rows,
        "frequencies": rows,
        "reference": rows,
        "bandwidth": positive,
        "epsilon": positive,
        "centre": lambda array: _is_real(array, dim),
        "dim": lambda array: count(array) and array.item() == dim,
        "n_columns": lambda array: count(array) and array.item() == dim,
        "n_quantiles": lambda array: (
            count(array) and array.item() * len(state.get("directions", range(dim))) <= _MOST_CELLS
        ),
        "n_features": lambda array: (
            count(array) and (array.item() + 1) // 2 == len(state["frequencies"])
        ),
        "levels": lambda array: (
            _is_real(array, state["n_quantiles"].item())
            and bool((np.diff(array, prepend=0, append=1) >= 0).all())
        ),
        "reference_weights": lambda array: (
            _is_real(array, len(state["reference"])) and bool(array.min() >= 0 < array.max())
        ),
    }
    for name, array in state.items():
        _require(name, name in rules and rules[name](array))


def _validate_width(state: State, centre: Array | None) -> None:
    """Require a state to give new bags as many features as the stored ones have."""
    factors = [len(state[name]) for name in ("directions", "reference") if name in state]
    counts = ("n_columns", "n_quantiles", "n_features")
    factors += [state[name].item() for name in counts if name in state]
    if factors:
        _require("embedding's width", centre is not None and len(centre) == np.prod(factors))


def _is_piece(arrays: Mapping[str, Array], count: int, dim: int, centre: Array | None) -> bool:
    if centre is not None:
        (values,) = (arrays[name] for name in COORDINATE_ARRAYS if name in arrays)
        return _is_real(centre, len(centre)) and _is_real(values.astype(float), count, len(centre))
    offsets, size = arrays["offsets"], len(arrays["points"])
    return (
        offsets.dtype == np.int64
        and offsets.shape == (count + 1,)
        and (offsets[0], offsets[-1]) == (0, size)
        and bool((offsets[1:] > offsets[:-1]).all())
        and _is_real(arrays["points"], size, dim)
        and _is_real(arrays["weights"], size)
        and _is_real(arrays["self_products"], count)
    )


def _is_real(array: Array, *shape: int) -> bool:
    return array.dtype == np.float64 and array.shape == shape and bool(np.isfinite(array).all())


def _require(name: str, condition: bool | np.bool_) -> None:
    if not condition:
        raise ValueError(f"its {name} cannot be right")
