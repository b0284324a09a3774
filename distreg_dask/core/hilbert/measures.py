"""Exact kernel mean embeddings, which have no finite vector and are kept as weighted points."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from distreg_dask.core.arrays import Array, offsets_of, ranges
from distreg_dask.core.hilbert.support import find_support
from distreg_dask.core.jit import compiled
from distreg_dask.core.simd.exponential import fast_exp
from distreg_dask.core.simd.ragged import add_up

_STORED_KERNELS = ("gaussian", "laplace")  # A kernel is stored as its position here.

_STRIP = 256  # Points whose kernel values are computed together.
_ROUNDING = 2e-14  # A squared distance below this fraction of the squared norms counts as 0.


@dataclass(frozen=True, eq=False)
class Measures:
    """n kernel mean embeddings, with ⟨μ, ν⟩ = ΣΣ μ(s) ν(t) k(s, t) summed in float64.

    Attributes
    ----------
    points : (P, d) float64 array
        Bag i is ``points[offsets[i]:offsets[i + 1]]``.
    offsets : (n + 1,) int64 array
    weights : (P,) float64 array
        They sum to 1 within each bag.
    kernel : "gaussian" or "laplace"
        exp(−r²/2) or exp(−r), where r = ‖s − t‖ / `bandwidth`.
    bandwidth : float
    self_products : (n,) float64 array
        ⟨μ, μ⟩ for each bag.
    """

    points: Array
    offsets: Array
    weights: Array
    kernel: str
    bandwidth: float
    self_products: Array

    @classmethod
    def of(
        cls, points: Array, offsets: Array, weights: Array, kernel: str, bandwidth: float
    ) -> Measures:
        """Embed ragged bags, merging each bag's repeated points and normalising its weights."""
        support, codes = find_support(points)
        codes, offsets, normalised = _merge_repeats(codes, offsets, weights, len(support))
        points, bandwidth = support[codes], float(bandwidth)
        products = _compute_self_products(
            points, offsets, normalised, kernel == "laplace", bandwidth
        )
        return cls(points, offsets, normalised, kernel, bandwidth, products)

    @property
    def nbytes(self) -> int:
        """The number of bytes that the embedded bags occupy."""
        return sum(array.nbytes for array in self.to_arrays().values())

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: slice | Array) -> Measures:
        sizes = np.diff(self.offsets)[index]
        rows = ranges(self.offsets[:-1][index], sizes)
        return replace(
            self,
            points=self.points[rows],
            offsets=offsets_of(sizes),
            weights=self.weights[rows],
            self_products=self.self_products[index],
        )

    @classmethod
    def concatenate(cls, groups: Sequence[Measures]) -> Measures:
        """Join groups of bags that have the same kernel into one, in order."""
        return replace(
            groups[0],
            points=np.concatenate([group.points for group in groups]),
            offsets=offsets_of(np.concatenate([np.diff(group.offsets) for group in groups])),
            weights=np.concatenate([group.weights for group in groups]),
            self_products=np.concatenate([group.self_products for group in groups]),
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Measures:
        """Rebuild the embedded bags from the result of `to_arrays`."""
        return cls(
            arrays["points"],
            arrays["offsets"],
            arrays["weights"],
            _STORED_KERNELS[arrays["kernel"].item()],
            arrays["bandwidth"].item(),
            arrays["self_products"],
        )

    def to_arrays(self) -> dict[str, Array]:
        """Return everything that must be stored, as named numeric arrays."""
        return {
            "points": self.points,
            "offsets": self.offsets,
            "weights": self.weights,
            "kernel": np.array([_STORED_KERNELS.index(self.kernel)]),
            "bandwidth": np.array([self.bandwidth]),
            "self_products": self.self_products,
        }

    def squared_norms(self) -> Array:
        """Return the (n,) float64 squared distances from the origin."""
        return self.self_products

    def squared_distances(self, other: Measures, dtype: DTypeLike) -> Array:
        """Compute the C-ordered (n, m) matrix of plug-in MMD², which is 0 between equal bags.

        The kernel is evaluated once per pair of distinct points, however many bags hold them.
        """
        if len({(each.kernel, each.bandwidth, each.points.shape[1]) for each in (self, other)}) > 1:
            raise ValueError("Distances need bags with the same kernel, bandwidth and columns.")
        mine = self._index_by_point()
        theirs = mine if other is self else other._index_by_point()
        products = np.zeros((len(self), len(other)))
        laplace = self.kernel == "laplace"
        _add_inner_products(products, mine, theirs, laplace, self.bandwidth, other is self)
        _products_to_distances(products, self.self_products, other.self_products, other is self)
        return products.astype(dtype, copy=False)

    def own_values(self, points: Array, offsets: Array) -> Array:
        """Evaluate each bag's embedding ∫ k(x, t) dμ(t) at its run of some `points`."""
        # A point that repeats within a run is evaluated once.
        owners = np.repeat(np.arange(len(self)), np.diff(offsets))
        support, codes = find_support(points)
        pairs, places = np.unique(owners * len(support) + codes, return_inverse=True)
        owners, codes = np.divmod(pairs, len(support))
        runs = support[codes], offsets_of(np.bincount(owners))
        kernel, values = (self.kernel == "laplace", self.bandwidth), np.zeros(len(pairs))
        _add_own_values(self.points, self.offsets, self.weights, *runs, *kernel, values)
        return values[places]

    def weighted_values(self, points: Array, offsets: Array, weights: Array) -> Array:
        """Evaluate K sums of these m embeddings at each of n runs of `points`, and return (P, K).

        Run i takes the sums with the (K, n, m) ``weights[:, i]``.
        """
        support, codes = find_support(points)
        owners = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        order, values = np.argsort(codes, kind="stable"), np.empty((len(points), len(weights)))
        runs = _InvertedIndex(support, offsets_of(np.bincount(codes)), owners[order], np.empty(0))
        kernel, found = (self.kernel == "laplace", self.bandwidth), np.empty_like(values)
        _fill_weighted_values(self._index_by_point(), runs, weights.copy(), *kernel, found)
        values[order] = found
        return values

    def _index_by_point(self) -> _InvertedIndex:
        support, codes = find_support(self.points)
        order = np.argsort(codes, kind="stable")
        bags = np.repeat(np.arange(len(self)), np.diff(self.offsets))
        return _InvertedIndex(
            support, offsets_of(np.bincount(codes)), bags[order], self.weights[order]
        )


class _InvertedIndex(NamedTuple):
    """For each distinct point, the bags that hold it and its weight in each of them.

    The entries of ``support[s]`` are ``offsets[s]:offsets[s + 1]`` of `bags` and `weights`.
    """

    support: Array
    offsets: Array
    bags: Array
    weights: Array


@compiled
def _merge_repeats(
    codes: Array, offsets: Array, weights: Array, n_codes: int
) -> tuple[Array, Array, Array]:
    """Merge equal codes within each bag, and return the codes, offsets and normalised weights."""
    merged, normalised = np.empty_like(codes), np.zeros(len(codes))
    bounds, positions = np.zeros_like(offsets), np.full(n_codes, -1)
    count = 0
    for bag in range(len(offsets) - 1):
        for row in range(offsets[bag], offsets[bag + 1]):
            code = codes[row]
            if positions[code] < bounds[bag]:
                positions[code], merged[count] = count, code
                count += 1
            normalised[positions[code]] += weights[row]
        total = add_up(normalised[bounds[bag] : count])
        for position in range(bounds[bag], count):
            normalised[position] /= total
        bounds[bag + 1] = count
    return merged[:count], bounds, normalised[:count]


@compiled
def _transpose(rows: Array, columns: Array) -> None:
    for i in range(rows.shape[0]):
        for k in range(rows.shape[1]):
            columns[k, i] = rows[i, k]


@compiled
def _compute_kernel_row(
    point: Array, strip: Array, laplace: bool, bandwidth: float, row: Array
) -> None:
    """Fill `row` with the kernel between a point and the first columns of a (d, width) strip."""
    row[:] = 0.0
    paired = len(point) - len(point) % 2
    for k in range(0, paired, 2):
        first, second = point[k], point[k + 1]
        for j in range(len(row)):
            row[j] += (first - strip[k, j]) ** 2 + (second - strip[k + 1, j]) ** 2
    for k in range(paired, len(point)):
        last = point[k]
        for j in range(len(row)):
            row[j] += (last - strip[k, j]) ** 2
    if laplace:
        for j in range(len(row)):
            row[j] = np.sqrt(row[j])
    rate = -1 / bandwidth if laplace else -0.5 / bandwidth**2
    for j in range(len(row)):
        row[j] = fast_exp(rate * row[j])


@compiled
def _compute_self_products(
    points: Array, offsets: Array, weights: Array, laplace: bool, bandwidth: float
) -> Array:
    """Compute ⟨μ, μ⟩ for each bag."""
    products = np.zeros(len(offsets) - 1)
    strip, buffer = np.empty((points.shape[1], _STRIP)), np.empty(_STRIP)
    for bag in range(len(products)):
        for start in range(offsets[bag], offsets[bag + 1], _STRIP):
            stop = min(start + _STRIP, offsets[bag + 1])
            _transpose(points[start:stop], strip)
            row, strip_weights, subtotal = buffer[: stop - start], weights[start:stop], 0.0
            for i in range(offsets[bag], stop):
                _compute_kernel_row(points[i], strip, laplace, bandwidth, row)
                mean = 0.0
                for j in range(len(row)):
                    mean += strip_weights[j] * row[j]
                subtotal += (2 if i < start else 1) * weights[i] * mean
            products[bag] += subtotal
    return products


@compiled
def _products_to_distances(
    products: Array, row_norms: Array, column_norms: Array, symmetric: bool
) -> None:
    """Turn the result of `_add_inner_products` into squared distances, in place."""
    for i in range(len(row_norms)):
        for j in range(i if symmetric else 0, len(column_norms)):
            norms = row_norms[i] + column_norms[j]
            distance = norms - 2 * (products[i, j] + (products[j, i] if symmetric else 0.0))
            products[i, j] = 0.0 if distance < _ROUNDING * norms else distance
            if symmetric:
                products[j, i] = products[i, j]


@compiled
def _add_inner_products(
    products: Array,
    left: _InvertedIndex,
    right: _InvertedIndex,
    laplace: bool,
    bandwidth: float,
    symmetric: bool,
) -> None:
    """Add ⟨μ, ν⟩ to `products` for every pair of a left and a right bag.

    If `symmetric`, both sides are the same bags. Only half of the pairs of points are then visited,
    and the inner products are the result plus its transpose.
    """
    strip, buffer = np.empty((right.support.shape[1], _STRIP)), np.empty(_STRIP)
    n_right = products.shape[1]
    means = np.empty((n_right, _STRIP))  # Each right bag's embedding, at the strip's points.
    column = np.empty(n_right)
    for start in range(0, len(left.support), _STRIP):
        stop = min(start + _STRIP, len(left.support))
        _transpose(left.support[start:stop], strip)
        whole, count = (start, stop) if symmetric else (len(right.support), len(right.support))
        _fill_means(right, whole, count, strip, laplace, bandwidth, buffer[: stop - start], means)
        for point in range(start, stop):
            for bag in range(n_right):
                column[bag] = means[bag, point - start]
            for entry in range(left.offsets[point], left.offsets[point + 1]):
                row, weight = products[left.bags[entry]], left.weights[entry]
                for bag in range(n_right):
                    row[bag] += weight * column[bag]


@compiled
def _fill_means(
    bags: _InvertedIndex,
    whole: int,
    count: int,
    strip: Array,
    laplace: bool,
    bandwidth: float,
    row: Array,
    means: Array,
) -> None:
    """Evaluate each bag's embedding at a strip's first points, one for each entry of `row`.

    Only the first `count` of the bags' distinct points are used, and those from `whole` on by half.
    """
    means[:] = 0.0
    for point in range(count):
        _compute_kernel_row(bags.support[point], strip, laplace, bandwidth, row)
        factor = 1.0 if point < whole else 0.5
        for entry in range(bags.offsets[point], bags.offsets[point + 1]):
            bag, weight = bags.bags[entry], factor * bags.weights[entry]
            for j in range(len(row)):
                means[bag, j] += weight * row[j]


@compiled
def _fill_weighted_values(
    bags: _InvertedIndex,
    runs: _InvertedIndex,
    weights: Array,
    laplace: bool,
    bandwidth: float,
    values: Array,
) -> None:
    """Fill a row of `values` for each entry of `runs`."""
    strip, buffer = np.empty((bags.support.shape[1], _STRIP)), np.empty(_STRIP)
    count, n_bags = len(bags.support), weights.shape[2]
    means, column = np.empty((n_bags, _STRIP)), np.empty(n_bags)
    for start in range(0, len(runs.support), _STRIP):
        stop = min(start + _STRIP, len(runs.support))
        _transpose(runs.support[start:stop], strip)
        _fill_means(bags, count, count, strip, laplace, bandwidth, buffer[: stop - start], means)
        for point in range(start, stop):
            for bag in range(n_bags):
                column[bag] = means[bag, point - start]
            for entry in range(runs.offsets[point], runs.offsets[point + 1]):
                for output in range(len(weights)):
                    total = 0.0
                    for bag in range(n_bags):
                        total += weights[output, runs.bags[entry], bag] * column[bag]
                    values[entry, output] = total


@compiled
def _add_own_values(
    points: Array,
    offsets: Array,
    weights: Array,
    at: Array,
    at_offsets: Array,
    laplace: bool,
    bandwidth: float,
    values: Array,
) -> None:
    strip, buffer = np.empty((points.shape[1], _STRIP)), np.empty(_STRIP)
    for bag in range(len(offsets) - 1):
        for start in range(at_offsets[bag], at_offsets[bag + 1], _STRIP):
            stop = min(start + _STRIP, at_offsets[bag + 1])
            _transpose(at[start:stop], strip)
            row = buffer[: stop - start]
            for i in range(offsets[bag], offsets[bag + 1]):
                _compute_kernel_row(points[i], strip, laplace, bandwidth, row)
                for j in range(len(row)):
                    values[start + j] += weights[i] * row[j]
