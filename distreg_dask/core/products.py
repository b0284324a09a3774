"""Products of one tile of a symmetric matrix with a few vectors, accumulated in float64.

Vectors are stored as rows, (k, n), so that the inner loops run over contiguous memory. BLAS
would read the tile twice, is slow with few columns, and sums a float32 tile in float32.
"""

import numpy as np

from distreg_dask.core.arrays import Array, compiled


def accumulate(tile: Array, rows: slice, columns: slice, vectors: Array, out: Array) -> None:
    """Add to `out` the product of `vectors` with the tile and, off the diagonal, its mirror."""
    by_row, by_column = vectors[:, rows].copy(), vectors[:, columns].copy()
    to_rows, to_columns = np.zeros_like(by_row), np.zeros_like(by_column)
    _both_ways(tile, by_row, by_column, to_rows, to_columns)
    out[:, rows] += to_rows
    if rows != columns:
        out[:, columns] += to_columns


@compiled
def _both_ways(
    tile: Array, by_row: Array, by_column: Array, to_rows: Array, to_columns: Array
) -> None:
    """Four rows at a time: they stay in cache for every vector, and share each store."""
    height, width = tile.shape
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
