"""Hashes of rows, and digests of bags that ignore the order of their rows.

A digest is the sum, modulo 2⁶⁴, of its rows' hashes. Lanes 0 and 1 cover the features and the
weight, and lane 2 the extra columns. Studies store digests, so these functions must not change.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.jit import compiled
from distreg_dask.core.sampling import GAMMA, scramble
from distreg_dask.readers import limits
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.table import Column

SKETCH_SIZE = 64

_SEEDS = (GAMMA, np.uint64(0xC2B2AE3D27D4EB4F))
_INFINITY_BITS = np.uint64(0x7FF0000000000000)
_MAGNITUDE = np.uint64(0x7FFFFFFFFFFFFFFF)


@compiled
def _absorb(first: np.uint64, second: np.uint64, word: np.uint64) -> tuple[np.uint64, np.uint64]:
    first = scramble((first ^ word) + _SEEDS[0])
    return first, scramble((second + word) ^ _SEEDS[1])


@compiled
def _bits(number: float) -> np.uint64:
    """A number's bits as float64, the same for both zeros and for every NaN."""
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
def mixed(left: Array, right: Array) -> Array:
    """Combine two arrays of hashes, element by element. The order of the two matters."""
    result = np.empty(len(left), np.uint64)
    for row in range(len(left)):
        result[row] = scramble(scramble(left[row] + _SEEDS[0]) ^ right[row])
    return result


@compiled
def add_by_code(codes: Array, hashes: Array, digests: Array) -> None:
    """Add each row of `hashes` to the row of `digests` that its code names."""
    for row in range(len(codes)):
        for lane in range(3):
            digests[codes[row], lane] += hashes[row, lane]


def hash_strings(column: Column) -> Array:
    """The (m, 2) hashes of Arrow strings. A null hashes as ""."""
    column = column.cast(pa.large_string())
    column = column.fill_null("") if column.null_count else column
    _, offsets, characters = column.buffers()
    hashes = np.empty((len(column), 2), np.uint64)
    if len(column):
        offsets = np.frombuffer(offsets, np.int64)[column.offset :]
        characters = np.frombuffer(characters or b"", np.uint8)
        _hash_strings(_frozen(offsets), _frozen(characters), hashes)
    return hashes


def hash_texts(texts: Sequence[str] | Array) -> Array:
    """The (m, 2) hashes of Python strings."""
    return hash_strings(pa.array(texts, pa.large_string()))


def hash_rows(
    points: Array, weights: Array | None, features: Iterable[Array], extras: Iterable[Array]
) -> Array:
    """The (m, 3) hashes of rows. Each text column comes as the (m, 2) hashes of its cells."""
    hashes = np.zeros((len(points), 3), np.uint64)
    weights = np.ones(len(points)) if weights is None else weights
    _hash_numbers(_frozen(points), _frozen(weights), hashes)
    for column in features:
        for lane in (0, 1):
            hashes[:, lane] = mixed(hashes[:, lane].copy(), column[:, lane].copy())
    # Starting from the point's hash ties each extra value to its point.
    tied = hashes[:, 0].copy()
    for column in extras:
        hashes[:, 2] = tied = mixed(tied, column[:, 0].copy())
    return hashes


def digest_bags(bags: BagArray, schema: Schema) -> Array:
    """The (n, 3) uint64 digests of bags whose points are in the order of ``schema.numeric``."""
    digests = np.zeros((len(bags), 3), np.uint64)
    for owners, hashes in hash_bag_rows(bags, schema):
        add_by_code(owners, hashes, digests)
    return digests


def hash_bag_rows(bags: BagArray, schema: Schema) -> Iterable[tuple[Array, Array]]:
    """For each batch of rows, the index of each row's bag and the rows' (m, 3) hashes."""
    levels = {name: hash_texts(column.levels) for name, column in bags.categories.items()}

    def cells(name: str, rows: Array) -> Array:
        if name not in levels:
            return np.repeat(hash_texts([""]), len(rows), axis=0)
        hashes: Array = levels[name][bags.categories[name].codes[rows]]
        return hashes

    step = limits.batch_rows(bags.dim)
    for start in range(0, len(bags.points), step):
        span = slice(start, min(start + step, len(bags.points)))
        rows = np.arange(span.start, span.stop)
        owners = np.searchsorted(bags.offsets, rows, "right") - 1
        weights = None if bags.weights is None else bags.weights[span]
        features = [cells(name, rows) for name in schema.categorical]
        extras = [cells(name, rows) for name in schema.extras]
        yield owners.astype(np.int32), hash_rows(bags.points[span], weights, features, extras)


class MinHash:
    """The smallest distinct hashes of a file's rows: a sample that ignores their order.

    How much of an earlier sketch turns up among the rows tells a file that has grown or been
    corrected from a new one under an old name.
    """

    def __init__(self, known: Array | None) -> None:
        self.smallest = np.empty(0, np.uint64)
        self._known = np.asarray([] if known is None else known, np.uint64)
        self._found = np.zeros(len(self._known), bool)

    def add(self, id_hashes: Array, row_hashes: Array) -> None:
        """Take in rows, given the hash of each one's bag id and its (m, 3) hashes."""
        hashes = mixed(id_hashes, row_hashes[:, 0].copy())
        if len(self._known):
            self._found |= np.isin(self._known, hashes[hashes <= self._known.max()])
        if len(self.smallest) == SKETCH_SIZE:
            hashes = hashes[hashes < self.smallest[-1]]
        merged = np.sort(np.concatenate([self.smallest, hashes]))
        distinct = np.concatenate([[True], merged[1:] != merged[:-1]])
        self.smallest = merged[distinct][:SKETCH_SIZE].copy()

    @property
    def overlap(self) -> float:
        """The fraction of the known sketch that has turned up."""
        return float(self._found.mean()) if len(self._known) else 0.0


def _frozen(array: Array) -> Array:
    """A contiguous read-only view, so that Numba compiles one version for any input."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
