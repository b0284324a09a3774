"""Noticing that the code of a user's embedding has changed since it was fitted.

Two checks complement each other. A digest of the bytecode sees any edit to ``fit``, ``transform``
and the functions that they call, but also changes with the version of Python, so it only decides
what is computed again. A *probe*, which is the embedding of two small synthetic bags, sees a change
of behaviour wherever it comes from, and so decides whether a fitted model may still be used.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType

import numpy as np
import xxhash

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.hilbert import Embedded

_PROBE_OFFSETS = np.array([0, 24, 88])
_TOLERANCE = 1e-4  # Of the largest value. Float32 sums differ by far less between processors.

Transform = Callable[[BagArray], Array | Embedded]


def code_digest(embedding: type) -> str:
    """Hash the bytecode of ``fit``, ``transform`` and what they call within their own package.

    The digest starts with the version of Python, since only those of one version can be compared.
    """
    digest, seen = xxhash.xxh3_64(), set()
    waiting = [getattr(embedding, name) for name in ("fit", "transform")]
    package = embedding.__module__.partition(".")[0]
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        for code in _nested_code(function.__code__):
            constants = [_spell(value) for value in code.co_consts if value is not function.__doc__]
            digest.update(code.co_code + repr((code.co_names, constants)).encode())
            for name in code.co_names:
                called = getattr(embedding, name, None) or function.__globals__.get(name)
                if str(getattr(called, "__module__", "")).partition(".")[0] == package:
                    waiting.append(getattr(called, "__func__", called))
    return f"{sys.implementation.cache_tag}:{digest.hexdigest()}"


def is_edited(embedding: type, digest: str) -> bool:
    """Return whether a class is known to have other code than when its `digest` was taken."""
    current = code_digest(embedding)
    return current != digest and current.partition(":")[0] == digest.partition(":")[0]


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _spell(constant: object) -> str:
    """Spell a constant in the same way in every process."""
    if isinstance(constant, frozenset):
        return repr(sorted(map(repr, constant)))
    return "code" if isinstance(constant, CodeType) else repr(constant)


@dataclass(frozen=True, eq=False)
class Probe:
    """Two synthetic bags, and the values that an embedding gave them when it was fitted.

    Attributes
    ----------
    points : (88, d) array
        Each column runs through the quantiles of the training points in an order of its own, so
        that the values are valid for the embedding while no row is a training point.
    weights : (88,) array, or (0,) if the training points have no weights
    values : (2, D) array
    """

    points: Array
    weights: Array
    values: Array

    @classmethod
    def record(cls, transform: Transform, points: Array, weighted: bool) -> Probe | None:
        """Probe an embedding near the (m, d) training `points`.

        Returns None for one that refuses synthetic bags, or gives them other values each time.
        """
        rng, count = np.random.default_rng(0), _PROBE_OFFSETS[-1]
        quantiles = np.quantile(points, np.linspace(0, 1, count), axis=0, method="nearest")
        weights = rng.uniform(0.5, 2, count * weighted)
        synthetic = np.ascontiguousarray(rng.permuted(quantiles, axis=0))
        values = _embed(transform, synthetic, weights)
        probe = None if values is None else cls(synthetic, weights, values)
        return probe if probe is not None and probe.matches(transform) else None

    def has_shape(self, dim: int) -> bool:
        """Return whether the arrays, which may come from a stranger's file, make two valid bags."""
        count = _PROBE_OFFSETS[-1]
        return self.points.shape == (count, dim) and self.weights.shape in ((0,), (count,))

    def matches(self, transform: Transform) -> bool:
        """Return whether an embedding still gives the recorded values."""
        values = _embed(transform, self.points, self.weights)
        if values is None or values.shape != self.values.shape:
            return False
        scale = np.abs(self.values).max(initial=0, where=np.isfinite(self.values))
        return np.allclose(values, self.values, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)


def _embed(transform: Transform, points: Array, weights: Array) -> Array | None:
    ids = np.array(["probe 1", "probe 2"], object)
    bags = BagArray(points.copy(), _PROBE_OFFSETS, ids, weights.copy() if len(weights) else None)
    try:
        with np.errstate(all="ignore"):
            result = transform(bags)
        values = result if isinstance(result, np.ndarray) else result.squared_norms()[:, None]
        return np.array(values, np.float64)
    except Exception:  # The user's code may raise anything about bags that it did not expect.
        return None
