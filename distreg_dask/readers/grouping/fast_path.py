"""The fast path for a `BagArray` that already fits a schema: nothing is copied or sorted."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray, Categorical
from distreg_dask.readers.formats.matrix import numbered_columns
from distreg_dask.readers.grouping.digests import MinHash, add_by_code, hash_bag_rows, hash_strings
from distreg_dask.readers.grouping.summaries import RowCounts, ScanSummary
from distreg_dask.readers.schema.binding import ColumnBinding
from distreg_dask.readers.schema.definition import Schema


def can_use_directly(content: object, schema: Schema, binding: ColumnBinding) -> bool:
    """Return whether `content` is a `BagArray` whose points can be used as they are.

    Anything else goes through `TableScan`, which also reports the row of any bad value.
    """
    if not isinstance(content, BagArray) or schema.transforms or binding.bag is None:
        return False
    if schema.where or schema.id_parts or schema.missing_code or schema.time in binding.fields:
        return False
    bags = content
    covariates = [bags.covariates.get(column) for column in binding.fields.values()]
    return (
        tuple(binding.numeric.values()) == (bags.columns or numbered_columns(bags.dim))
        and bags.points.dtype in (np.float32, np.float64)
        and all(column in (None, *bags.categories) for column in binding.categories.values())
        and all(
            values is not None and schema.kinds.get(name, _kind(values)) == _kind(values)
            for name, values in zip(binding.fields, covariates, strict=True)
        )
        and all(map(_is_finite, [bags.points, bags.weights, *covariates]))
        and (bags.weights is None or bool(bags.weights.min() >= 0))
    )


def apply_schema(bags: BagArray, schema: Schema, binding: ColumnBinding) -> BagArray:
    """Return the same points, with their columns named as in the schema."""
    blank = Categorical(np.zeros(len(bags.points), np.int32), np.array([""], object))
    categories = {
        name: blank if column is None else bags.categories[column]
        for name, column in binding.categories.items()
    }
    return replace(bags, columns=schema.numeric, categories=categories, covariates={})


def summarize_bags(
    bags: BagArray, schema: Schema, binding: ColumnBinding, sketch: MinHash
) -> ScanSummary:
    """Return what a scan of the bags would find, and add their rows to `sketch`."""
    fields = {name: bags.covariates[column] for name, column in binding.fields.items()}
    kinds = {**schema.kinds, **{name: _kind(values) for name, values in fields.items()}}
    ids = pa.array(bags.ids, pa.large_string())
    id_hashes = hash_strings(ids)[:, 0]
    digests = np.zeros((len(bags), 3), np.uint64)
    for bag_indices, hashes in hash_bag_rows(apply_schema(bags, schema, binding), schema):
        add_by_code(bag_indices, hashes, digests)
        sketch.add(id_hashes[bag_indices], hashes)
    masses = None if bags.weights is None else np.column_stack([bags.masses(), np.zeros(len(bags))])
    counts = RowCounts(read=len(bags.points))
    return ScanSummary(
        ids,
        bags.sizes,
        digests,
        masses,
        fields,
        bags.points.dtype,
        sketch,
        counts,
        kinds,
        field_names=tuple(fields),
    )


def _kind(values: Array) -> str:
    return "text" if values.dtype == object else "number"


def _is_finite(values: Array | None) -> bool:
    if values is None or values.dtype == object or not values.size:
        return True
    return bool(np.isfinite(values.min()) and np.isfinite(values.max()))
