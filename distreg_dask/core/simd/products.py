"""Products of a float32 or float64 tile with a few vectors, accumulated in float64.

Vectors are stored as rows, (k, n), so that the inner loops run over contiguous memory. BLAS is
slow with few columns, and sums a float32 tile in float32. The loops take four rows of the tile at
a time: the rows stay in cache for all the vectors, and share each load and store of a vector.
"""

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled


def accumulate(tile: Array, rows: slice, columns: slice, vectors: Array, out: Array) -> None:
    """Add to `out` one tile's contribution to ``vectors @ K``, for a symmetric matrix K.

    `tile` is ``K[rows, columns]``. Unless it is on the diagonal, the contribution of its transpose
    is added too.
    """
    by_column = vectors[:, columns].copy()
    if rows == columns:
        out[:, rows] += along_rows(tile, by_column)
        return
    to_rows, to_columns = _along_rows_and_columns(tile, vectors[:, rows].copy(), by_column)
    out[:, rows] += to_rows
    out[:, columns] += to_columns


@compiled
def along_rows(tile: Array, vectors: Array) -> Array:
    """Compute ``vectors @ tile.T`` in float64."""
    height, width = tile.shape
    out = np.zeros((len(vectors), height))
    for i in range(0, height, 4):
        last = height - 1
        i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        row0, row1, row2, row3 = tile[i], tile[i1], tile[i2], tile[i3]
        for k in range(len(vectors)):
            vector = vectors[k]
            sum0 = sum1 = sum2 = sum3 = 0.0
            for j in range(width):
                sum0 += row0[j] * vector[j]
                sum1 += row1[j] * vector[j]
                sum2 += row2[j] * vector[j]
                sum3 += row3[j] * vector[j]
            out[k, i], out[k, i1], out[k, i2], out[k, i3] = sum0, sum1, sum2, sum3
    return out


@compiled
def along_columns(tile: Array, vectors: Array) -> Array:
    """Compute ``vectors @ tile`` in float64."""
    height, width = tile.shape
    out = np.zeros((len(vectors), width))
    for i in range(0, height - 3, 4):
        row0, row1, row2, row3 = tile[i], tile[i + 1], tile[i + 2], tile[i + 3]
        for k in range(len(vectors)):
            total = out[k]
            u0, u1, u2, u3 = vectors[k, i], vectors[k, i + 1], vectors[k, i + 2], vectors[k, i + 3]
            for j in range(width):
                total[j] += row0[j] * u0 + row1[j] * u1 + row2[j] * u2 + row3[j] * u3
    for i in range(height - height % 4, height):
        for k in range(len(vectors)):
            for j in range(width):
                out[k, j] += tile[i, j] * vectors[k, i]
    return out


@compiled
def _along_rows_and_columns(tile: Array, by_row: Array, by_column: Array) -> tuple[Array, Array]:
    """Compute ``by_column @ tile.T`` and ``by_row @ tile``, reading the tile only once."""
    height, width = tile.shape
    to_rows, to_columns = np.zeros_like(by_row), np.zeros_like(by_column)
    for i in range(0, height - 3, 4):
        row0, row1, row2, row3 = tile[i], tile[i + 1], tile[i + 2], tile[i + 3]
        for k in range(len(by_row)):
            vector, mirrored = by_column[k], to_columns[k]
            u0, u1, u2, u3 = by_row[k, i], by_row[k, i + 1], by_row[k, i + 2], by_row[k, i + 3]
            sum0 = sum1 = sum2 = sum3 = 0.0
            for j in range(width):
                a, b, c, d, v = row0[j], row1[j], row2[j], row3[j], vector[j]
                sum0 += a * v
                sum1 += b * v
                sum2 += c * v
                sum3 += d * v
                mirrored[j] += a * u0 + b * u1 + c * u2 + d * u3
            to_rows[k, i], to_rows[k, i + 1] = sum0, sum1
            to_rows[k, i + 2], to_rows[k, i + 3] = sum2, sum3
    for i in range(height - height % 4, height):
        for k in range(len(by_row)):
            for j in range(width):
                to_rows[k, i] += tile[i, j] * by_column[k, j]
                to_columns[k, j] += tile[i, j] * by_row[k, i]
    return to_rows, to_columns
