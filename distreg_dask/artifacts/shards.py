"""Shards: immutable objects of whole bags, and reading any set of bags out of them or links."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import SHARDS, content_key, is_link
from distreg_dask.artifacts.links import Link
from distreg_dask.core.arrays import Array, batches, offsets_of
from distreg_dask.core.bags import BagArray, Categorical
from distreg_dask.core.table import grouped, positions
from distreg_dask.errors import RunError, listing
from distreg_dask.readers import Schema
from distreg_storage import DamagedError, Document, Store, ZarrStore

SHARD_BYTES = 48 << 20
TASK_BAGS = 2048
_TINY_BAGS_POINTS = 1 << 18  # About what a task of tiny bags needs, to be mostly work.
_SAMPLED_POINTS = 1024  # A sample of this many shows whether a shard may be sparse.
_TASK_POINTS = 20_000  # Fewer points than this are not worth a task.


class DamagedPoints(RunError):
    """Stored points cannot be read. Unlike everything derived, they cannot be recomputed."""

    @classmethod
    def of(cls, ids: Array, fault: object) -> DamagedPoints:
        """Return the error that names the bags and the remedy."""
        return cls(
            f"The stored points of bags {listing(ids)} are damaged ({fault}). Add their files "
            "again to repair them; `distreg verify` lists every such bag."
        )


def row_bytes(schema: Schema) -> int:
    """Return the most bytes that a point takes in a shard."""
    return 8 * (len(schema.stored_numeric) + 1) + 4 * (len(schema.categorical) + len(schema.extras))


def cut(sizes: Array, schema: Schema) -> Iterator[slice]:
    """Cut a sequence of bags of these sizes into shards."""
    return batches(sizes * row_bytes(schema) + 64, SHARD_BYTES)


def write(store: Store, bags: BagArray, writer: str | None = None) -> str:
    """Store bags as a shard, unless an undamaged copy is there already, and return its key.

    A shard that is marked with a `writer` has a key that no other writer's can have.
    """
    arrays = {**_stored_form(bags.points), "offsets": bags.offsets, "ids": bags.ids}
    if bags.weights is not None:
        arrays["weights"] = bags.weights
    for index, column in enumerate(bags.categories.values()):
        used, codes = np.unique(column.codes, return_inverse=True)
        arrays[f"codes.{index}"] = codes.astype(np.int32)
        arrays[f"levels.{index}"] = column.levels[used]
    attributes: Document = {"columns": list(bags.columns), "categories": list(bags.categories)}
    attributes |= {"writer": writer} if writer else {}
    key = content_key(SHARDS, arrays, attributes)
    if not is_sound(store, key):
        store.put(key, arrays, attributes, durable=True)
    return key


def _stored_form(points: Array) -> dict[str, Array]:
    """Return the points as they are or, if that halves their size, as compressed sparse rows."""
    bits, (count, dim) = points.view(f"u{points.itemsize}"), points.shape  # −0 is not left out.
    index_type = np.min_scalar_type(dim)

    def is_halved(rows: Array) -> bool:
        values = np.count_nonzero(rows) * (points.itemsize + index_type.itemsize)
        return bool(values + 8 * len(rows) < rows.nbytes / 2)

    if not (is_halved(bits[:: 1 + count // _SAMPLED_POINTS]) and is_halved(bits)):
        return {"points": points}
    rows, columns = np.nonzero(bits)
    return {
        "sparse.values": points[rows, columns],
        "sparse.columns": columns.astype(index_type),
        "sparse.starts": offsets_of(np.bincount(rows, minlength=count)),
    }


def _read_sparse(store: Store, key: str, first: int, last: int, dim: int) -> Array:
    """Return the points from `first` up to `last` of a shard that is stored sparse."""
    starts = store.get(key, ["sparse.starts"], slice(first, last + 1))["sparse.starts"]
    stored = store.get(key, ["sparse.values", "sparse.columns"], slice(starts[0], starts[-1]))
    points = np.zeros((last - first, dim), stored["sparse.values"].dtype)
    rows = np.repeat(np.arange(len(points)), np.diff(starts))
    points[rows, stored["sparse.columns"]] = stored["sparse.values"]
    return points


def extent(store: ZarrStore, key: str) -> tuple[int, int]:
    """Return a shard's number of points, and about the bytes that it takes once it is read."""
    layouts = store.layouts(key)
    nbytes = sum(each.nbytes for name, each in layouts.items() if not name.startswith("sparse."))
    if "points" in layouts:
        return layouts["points"].shape[0], nbytes
    count, dim = (
        layouts["sparse.starts"].shape[0] - 1,
        len((store.attributes(key) or {})["columns"]),
    )
    return count, nbytes + count * dim * np.dtype(layouts["sparse.values"].data_type).itemsize


@dataclass(frozen=True, eq=False)
class Selection:
    """Some bags of one shard: all that a worker needs in order to read them.

    Attributes
    ----------
    rows : the bags' positions in the shard, which increase
    catalog_rows : their rows in the catalog
    points : how many points they have in all
    """

    key: str
    rows: Array
    catalog_rows: Array
    ids: Array
    covariates: dict[str, Array]
    points: int

    def read(self, store: Store) -> BagArray:
        """Read the bags from the shard or, if that is a link, from the user's own store."""
        try:
            if is_link(self.key):
                bags = Link.load(store, self.key).read(store, self.rows, self.ids)
            else:
                bags = self._read_shard(store)
        except DamagedError as error:
            raise DamagedPoints.of(self.ids, error) from None
        return replace(bags, ids=self.ids.astype(object), covariates=self.covariates)

    def _read_shard(self, store: Store) -> BagArray:
        """Read only the chunks from the first of the bags to the last."""
        offsets = store.get(self.key, ["offsets"])["offsets"][self.rows[0] : self.rows[-1] + 2]
        about = store.attributes(self.key) or {}
        count = range(len(about["categories"]))
        names = ["points", "weights", *(f"codes.{index}" for index in count)]
        arrays = store.get(self.key, names, slice(offsets[0], offsets[-1]))
        arrays |= store.get(self.key, [f"levels.{index}" for index in count])
        if "points" not in arrays:
            dim = len(about["columns"])
            arrays["points"] = _read_sparse(store, self.key, offsets[0], offsets[-1], dim)
        categories = {
            name: Categorical(arrays[f"codes.{index}"], arrays[f"levels.{index}"])
            for index, name in enumerate(about["categories"])
        }
        span = BagArray(
            arrays["points"],
            offsets - offsets[0],
            np.empty(len(offsets) - 1, object),
            arrays.get("weights"),
            tuple(about["columns"]),
            categories,
        )
        chosen: BagArray = span[self.rows - self.rows[0]]
        return chosen


def select(
    catalog: Catalog, catalog_rows: Array, min_tasks: int = 1, bounded: bool = True
) -> list[Selection]:
    """Group bags by shard, and split the groups further if that makes fewer than `min_tasks`.

    A `bounded` group has at most `TASK_BAGS`. Otherwise one of tiny bags has up to 16 times more.
    """
    bags, fields = catalog.bags, catalog.fields
    limit = max(_TASK_POINTS, int(bags["size"][catalog_rows].sum()) // min_tasks + 1)
    selections = []
    for shard, members in grouped(bags["shard"][catalog_rows]):
        inside = catalog_rows[members][np.argsort(bags["row"][catalog_rows[members]])]
        sizes = bags["size"][inside]
        most = TASK_BAGS * (
            1 if bounded else np.clip(_TINY_BAGS_POINTS // (TASK_BAGS * sizes), 1, 16)
        )
        for run in batches(np.maximum(sizes, -(-limit // most)), limit):
            chosen = inside[run]
            covariates = {name: fields[name][chosen] for name in catalog.roles.covariates}
            points = int(bags["size"][chosen].sum())
            key, rows = catalog.shards[shard], bags["row"][chosen]
            selections.append(Selection(key, rows, chosen, catalog.ids[chosen], covariates, points))
    return selections


def read(store: Store, catalog: Catalog, catalog_rows: Array) -> BagArray:
    """Read distinct bags from any shards, in the order of `catalog_rows`."""
    selections = select(catalog, catalog_rows)
    bags = joined([selection.read(store) for selection in selections])
    found = np.concatenate([selection.catalog_rows for selection in selections])
    return bags[np.argsort(found)[np.argsort(np.argsort(catalog_rows))]]


def read_parts(store: Store, catalog: Catalog, parts: Array) -> BagArray:
    """Read some rows of ``catalog.parts`` in the order asked, each as one bag."""
    ordinals = catalog.parts["ordinal"]
    wanted = np.unique(ordinals[parts])
    siblings = np.flatnonzero(np.isin(ordinals, wanted))
    siblings = siblings[np.argsort(ordinals[siblings], kind="stable")]
    bags = read(store, catalog, np.searchsorted(catalog.ordinals, wanted))
    ids = bags.ids[np.searchsorted(wanted, ordinals[siblings])]
    offsets = offsets_of(catalog.parts["size"][siblings])
    return replace(bags, offsets=offsets, ids=ids, covariates={})[positions(parts, siblings)]


def joined(groups: Sequence[BagArray]) -> BagArray:
    """Concatenate bags, with blanks for the text columns that only some groups have."""
    names = dict.fromkeys(name for group in groups for name in group.categories)

    def completed(group: BagArray) -> BagArray:
        blank = Categorical(np.zeros(len(group.points), np.int32), np.array([""], object))
        return replace(group, categories={n: group.categories.get(n, blank) for n in names})

    return BagArray.concatenate([completed(group) for group in groups])


def is_sound(store: Store, key: str) -> bool:
    """Return whether a shard is there, with every byte as it was written."""
    try:
        store.check(key)
    except DamagedError:
        return False
    return True
