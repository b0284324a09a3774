"""Hashes of rows, and digests of bags that ignore the order of their rows.

A row's hash has three 64-bit components. The first two cover the features and the weight, and the
third covers the extra columns. A bag's digest is the sum of its rows' hashes, modulo 2⁶⁴. Studies
store digests, so these functions must not change.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.hashing import GAMMA, scramble
from distreg_dask.core.jit import compiled
from distreg_dask.readers import limits
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.table import Column

SKETCH_SIZE = 64

_SEEDS = (GAMMA, np.uint64(0xC2B2AE3D27D4EB4F))
_INFINITY_BITS = np.uint64(0x7FF0000000000000)
_MAGNITUDE = np.uint64(0x7FFFFFFFFFFFFFFF)


@compiled
def _absorb(first: np.uint64, second: np.uint64, word: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Mix one word into a hash state of two words."""
    first = scramble((first ^ word) + _SEEDS[0])
    return first, scramble((second + word) ^ _SEEDS[1])


@compiled
def _bits(number: float) -> np.uint64:
    """Return a number's bits as float64, the same for both zeros and for every NaN."""
    bits = np.float64(number).view(np.uint64)
    if bits & _MAGNITUDE == 0:
        return np.uint64(0)
    return _MAGNITUDE if bits & _MAGNITUDE > _INFINITY_BITS else bits


@compiled
def _hash_numbers(points: Array, weights: Array, hashes: Array) -> None:
    for row in range(len(points)):
        first, second = _absorb(_SEEDS[0], _SEEDS[1], _bits(weights[row]))
        for column in range(points.shape[1]):
            first, second = _absorb(first, second, _bits(points[row, column]))
        hashes[row, 0], hashes[row, 1] = first, second


@compiled
def _hash_strings(offsets: Array, characters: Array, hashes: Array) -> None:
    for row in range(len(hashes)):
        start, stop = offsets[row], offsets[row + 1]
        first, second = _absorb(_SEEDS[0], _SEEDS[1], np.uint64(stop - start))
        for word_start in range(start, stop, 8):
            word = np.uint64(0)
            for position in range(word_start, min(word_start + 8, stop)):
                word = (word << np.uint64(8)) | np.uint64(characters[position])
            first, second = _absorb(first, second, word)
        hashes[row, 0], hashes[row, 1] = first, second


@compiled
def combine_hashes(left: Array, right: Array) -> Array:
    """Combine two arrays of hashes, element by element. The order of the two matters."""
    result = np.empty(len(left), np.uint64)
    for row in range(len(left)):
        result[row] = scramble(scramble(left[row] + _SEEDS[0]) ^ right[row])
    return result


@compiled
def add_by_code(codes: Array, hashes: Array, digests: Array) -> None:
    """Add each row of `hashes` to the row of `digests` that its code names."""
    for row in range(len(codes)):
        for component in range(3):
            digests[codes[row], component] += hashes[row, component]


def hash_strings(column: Column) -> Array:
    """Return the (m, 2) hashes of Arrow strings. A null hashes as ""."""
    column = column.cast(pa.large_string())
    column = column.fill_null("") if column.null_count else column
    _, offsets, characters = column.buffers()
    hashes = np.empty((len(column), 2), np.uint64)
    if len(column):
        offsets = np.frombuffer(offsets, np.int64)[column.offset :]
        characters = np.frombuffer(characters or b"", np.uint8)
        _hash_strings(_read_only(offsets), _read_only(characters), hashes)
    return hashes


def hash_texts(texts: Sequence[str] | Array) -> Array:
    """Return the (m, 2) hashes of Python strings."""
    return hash_strings(pa.array(texts, pa.large_string()))


def hash_rows(
    points: Array, weights: Array | None, features: Iterable[Array], extras: Iterable[Array]
) -> Array:
    """Return the (m, 3) hashes of rows.

    `features` and `extras` are the text columns, each given as the (m, 2) hashes of its cells.
    """
    hashes = np.zeros((len(points), 3), np.uint64)
    weights = np.ones(len(points)) if weights is None else weights
    _hash_numbers(_read_only(points), _read_only(weights), hashes)
    for column in features:
        for component in (0, 1):
            hashes[:, component] = combine_hashes(
                hashes[:, component].copy(), column[:, component].copy()
            )
    # Starting from the point's hash ties each extra value to its point.
    chained = hashes[:, 0].copy()
    for column in extras:
        hashes[:, 2] = chained = combine_hashes(chained, column[:, 0].copy())
    return hashes


def digest_bags(bags: BagArray, schema: Schema) -> Array:
    """Compute a digest of each bag's content that ignores the order of its points.

    Parameters
    ----------
    bags : BagArray
        The n bags, with their columns in the order of ``schema.numeric``.
    schema : Schema
        Says which categorical columns are features and which are extras.

    Returns
    -------
    (n, 3) array of uint64
        The first two columns cover the features and weights, and the third the extras.

    Examples
    --------
    >>> from distreg_dask.readers import as_bags
    >>> first, second = digest_bags(as_bags([[1, 2], [2, 1]]), Schema(numeric=("x1",)))
    >>> bool((first == second).all())
    True
    """
    digests = np.zeros((len(bags), 3), np.uint64)
    for bag_indices, hashes in hash_bag_rows(bags, schema):
        add_by_code(bag_indices, hashes, digests)
    return digests


def hash_bag_rows(bags: BagArray, schema: Schema) -> Iterable[tuple[Array, Array]]:
    """Yield, for each batch of rows, the index of each row's bag and the rows' (m, 3) hashes."""
    levels = {name: hash_texts(column.levels) for name, column in bags.categories.items()}

    def cell_hashes(name: str, rows: Array) -> Array:
        if name not in levels:
            return np.repeat(hash_texts([""]), len(rows), axis=0)
        hashes: Array = levels[name][bags.categories[name].codes[rows]]
        return hashes

    step = limits.batch_rows(bags.dim)
    for start in range(0, len(bags.points), step):
        span = slice(start, min(start + step, len(bags.points)))
        rows = np.arange(span.start, span.stop)
        bag_indices = np.searchsorted(bags.offsets, rows, "right") - 1
        weights = None if bags.weights is None else bags.weights[span]
        features = [cell_hashes(name, rows) for name in schema.categorical]
        extras = [cell_hashes(name, rows) for name in schema.extras]
        yield bag_indices.astype(np.int32), hash_rows(bags.points[span], weights, features, extras)


class MinHash:
    """A sketch of a file: the smallest distinct hashes of its rows, whatever their order.

    `known` is the sketch of an earlier file of the same name. The fraction of it that is found
    among the rows tells whether that file has grown or been corrected, or whether this is a new
    one.
    """

    def __init__(self, known: Array | None) -> None:
        self.smallest = np.empty(0, np.uint64)
        self._known = np.asarray([] if known is None else known, np.uint64)
        self._found = np.zeros(len(self._known), bool)

    def add(self, id_hashes: Array, row_hashes: Array) -> None:
        """Add rows, given the hash of each one's bag id and their (m, 3) hashes."""
        hashes = combine_hashes(id_hashes, row_hashes[:, 0].copy())
        if len(self._known):
            self._found |= np.isin(self._known, hashes[hashes <= self._known.max()])
        if len(self.smallest) == SKETCH_SIZE:
            hashes = hashes[hashes < self.smallest[-1]]
        self._keep_smallest(hashes)

    def __add__(self, other: "MinHash") -> "MinHash":
        """Return the sketch of the rows of both, which must have the same known sketch."""
        both = MinHash(self._known)
        both._found = self._found | other._found
        both._keep_smallest(np.concatenate([self.smallest, other.smallest]))
        return both

    def _keep_smallest(self, hashes: Array) -> None:
        merged = np.sort(np.concatenate([self.smallest, hashes]))
        distinct = np.concatenate([[True], merged[1:] != merged[:-1]])[: len(merged)]
        self.smallest = merged[distinct][:SKETCH_SIZE].copy()

    @property
    def overlap(self) -> float:
        """The fraction of the known sketch that has been found among the rows."""
        return float(self._found.mean()) if len(self._known) else 0.0


def _read_only(array: Array) -> Array:
    """Return a contiguous read-only view, so that Numba compiles one version for any input."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
