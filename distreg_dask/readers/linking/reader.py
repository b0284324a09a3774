"""Reading some bags of a linked store through the same scan as any other source."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.bags import BagArray
from distreg_dask.readers.cell_parser import as_strings
from distreg_dask.readers.filesystems import filesystem_of
from distreg_dask.readers.formats import translate_errors
from distreg_dask.readers.formats.arrays.arrangement import Arrangement
from distreg_dask.readers.formats.arrays.collection import ArrayCollection, BagRange
from distreg_dask.readers.formats.arrays.stores import ForeignZarr
from distreg_dask.readers.grouping.codes import Vocabulary
from distreg_dask.readers.grouping.digests import MinHash
from distreg_dask.readers.grouping.scan import TableScan
from distreg_dask.readers.grouping.summaries import ScanSummary
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.binding import ColumnBinding
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.sources import Source
from distreg_dask.readers.table import Column, RowBatch, SourceTable


@dataclass(frozen=True)
class LinkRecipe:
    """How a store's arrays become bags. It holds no location and no credential.

    Attributes
    ----------
    missing, decimal, categorical : as in `ReadOptions`
    bag_id : the id of the store's only bag, if it has no ids
    """

    arrangement: Arrangement
    binding: ColumnBinding
    schema: Schema
    missing: str | None
    decimal: str | None
    categorical: tuple[str, ...]
    bag_id: str | None

    def to_json(self) -> dict[str, Any]:
        """Return the recipe as a dictionary of JSON values."""
        record: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        return record

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> LinkRecipe:
        """Rebuild a recipe from `to_json`."""
        return cls(
            Arrangement(**record["arrangement"]),
            ColumnBinding(**record["binding"]),
            Schema.from_json(record["schema"]),
            record["missing"],
            record["decimal"],
            tuple(record["categorical"]),
            record["bag_id"],
        )

    def fields(self, per_bag: bool) -> dict[str, str]:
        """Return the bound fields that have a value per bag, or those that have one per point."""
        bound, stored_per_bag = self.binding.fields.items(), self.arrangement.per_bag
        return {name: column for name, column in bound if (column in stored_per_bag) == per_bag}


def source_at(location: str) -> Source:
    """Return the Zarr store at a path or URL, to be opened with this process's credentials."""
    filesystem, path = filesystem_of(location)
    return Source(location, "", "zarr", filesystem=filesystem, path=path)


class LinkReader:
    """A linked store, opened with a recipe. Use it within `translating_errors`.

    If it `is_tolerant`, a missing value that the recipe would refuse only changes its bag's digest.
    """

    def __init__(
        self,
        source: Source,
        recipe: LinkRecipe,
        store: ForeignZarr | None = None,
        is_tolerant: bool = False,
    ) -> None:
        self.source, self.recipe, self._is_tolerant = source, recipe, is_tolerant
        self.store = store or ForeignZarr(source.filesystem, source.path)
        self.collection = ArrayCollection(
            source.display_name, recipe.arrangement, self.store.node, recipe.schema.missing_code
        )

    def translating_errors(self) -> AbstractContextManager[None]:
        """Raise whatever is wrong with the store as `InputError`, or as `ConnectionError`."""
        return translate_errors(self.source, "Zarr")

    @cached_property
    def signatures(self) -> dict[str, str]:
        """Hashes of all but the chunks that decides the ``points``, and the bags' ``values``.

        Neither changes when bags are appended.
        """
        recipe, collection, roles = self.recipe, self.collection, self.recipe.arrangement
        binding = replace(recipe.binding, fields=recipe.fields(per_bag=False))
        schema = recipe.schema
        points: list[Any] = [roles.division, roles.points, roles.bounds, collection.names]
        points += [asdict(binding), schema.transforms, schema.aggregate, recipe.missing]
        values: list[Any] = [roles.ids, recipe.fields(per_bag=True), recipe.missing, recipe.bag_id]
        if roles.division != "members":
            growing = 2 if collection.is_padded and roles.bounds else 1
            points += [(p, v.describe(growing)) for p, v in collection.point_variables.items()]
            points += [collection.variable(roles.bounds).describe()] if roles.bounds else []
            points += [collection.length] if roles.division == "rows" and not roles.ids else []
            paths = [path for path in (roles.ids, *roles.per_bag.values()) if path]
            values += [(path, collection.variable(path).describe()) for path in paths]
        return {
            name: hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).hexdigest()
            for name, parts in (("points", points), ("values", values))
        }

    def scan_values(self, bags: BagRange) -> tuple[Array, ScanSummary]:
        """Return some bags' ids, and the summary of a table that has a row of fields for each."""
        recipe, bag = self.recipe, self.recipe.arrangement.bag
        ids = self.collection.ids(bags) if recipe.bag_id is None else pa.array([recipe.bag_id])
        cells = {bag: ids, **self.collection.fields(bags)}
        batch = RowBatch(cells, range(bags.first, bags.first + len(bags)))
        table = SourceTable(self.source.display_name, tuple(cells), lambda _: iter([batch]))
        binding = ColumnBinding(bag, None, {}, {}, recipe.fields(per_bag=True))
        schema = replace(recipe.schema, categorical=(), extras=(), aggregate=None)
        scan = self._scan(table, binding, schema)
        for _ in scan:
            pass
        return np.array(as_strings(ids), object), scan.summary()

    def scan_points(self, bags: BagRange, chosen: Array, ids: Column) -> TableScan:
        """Return the scan of the `chosen` bags of a range, each of whose bags has one of `ids`."""
        recipe, bag = self.recipe, self.recipe.arrangement.bag
        table = self.collection.table(partial(self.collection.read, bags, chosen, {bag: ids}))
        binding = replace(recipe.binding, bag=bag, fields=recipe.fields(per_bag=False))
        return self._scan(table, binding, recipe.schema)

    def read(self, bags: BagRange, chosen: Array) -> tuple[BagArray, Array]:
        """Return the `chosen` bags, with no ids, and their (k, 3) digests. Some may be empty."""
        scan = self.scan_points(bags, chosen, pa.array(np.arange(len(bags))))
        arrays = _joined(each for _, each in scan)
        summary, sizes = scan.summary(), np.zeros(len(chosen), np.int64)
        found = np.searchsorted(chosen, summary.ids.cast(pa.int64()).to_numpy())
        digests = np.zeros((len(chosen), 3), np.uint64)
        sizes[found], digests[found] = summary.sizes, summary.digests
        columns = self.recipe.schema.numeric
        read = BagArray(
            arrays.get("points", np.empty((0, len(columns)))),
            offsets_of(sizes),
            np.empty(len(chosen), object),
            arrays["weights"][:, 0] if "weights" in arrays else None,
            columns,
            {
                name: levels.decode(arrays["categories"][:, position])
                for position, (name, levels) in enumerate(scan.levels.items() if arrays else ())
            },
        )
        return read, digests

    def _scan(self, table: SourceTable, binding: ColumnBinding, schema: Schema) -> TableScan:
        recipe = self.recipe
        missing = "impute" if self._is_tolerant and recipe.missing != "drop" else recipe.missing
        options = ReadOptions.of(
            missing=missing, decimal=recipe.decimal, categorical=recipe.categorical
        )
        levels = {name: Vocabulary() for name in binding.categories}
        return TableScan(table, schema, options, binding, "", levels, MinHash(None))


def _joined(batches: Iterable[Mapping[str, Array]]) -> dict[str, Array]:
    """Join batches' arrays by name, letting go of each batch as soon as it is copied."""
    held = list(batches)
    joined = {
        name: np.empty(
            (sum(len(batch[name]) for batch in held), first.shape[1]),
            np.result_type(*{batch[name].dtype for batch in held}),
        )
        for name, first in (held[0].items() if held else ())
    }
    stop = len(joined.get("points", ()))
    while held:
        batch = held.pop()
        start = stop - len(batch["points"])
        for name, rows in batch.items():
            joined[name][start:stop] = rows
        stop = start
    return joined
