"""A version of the data: which bags there are, where their points lie, and their labels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property

import numpy as np

from distreg_dask.artifacts.keys import CATALOGS, DIGEST_BITS, VERSIONS, content_key, join_bag_keys
from distreg_dask.core.arrays import Array
from distreg_dask.core.hashing import order_by_hash
from distreg_dask.core.labels import is_given
from distreg_dask.core.table import Table, blank
from distreg_dask.readers import Schema
from distreg_dask.readers.grouping.digests import combine_hashes, hash_texts
from distreg_storage import DamagedError, Document, Ledger, Store, fingerprint
from distreg_storage.root import FORMAT_VERSION

SKETCH = 64
_TABLES = ("bags", "parts", "sources")


def _empty_columns(dtype: type, *names: str, width: tuple[int, ...] = ()) -> dict[str, Array]:
    return {name: np.empty((0, *width), dtype) for name in names}


def _no_bags() -> Table:
    integers = _empty_columns(np.int64, "ordinal", "shard", "row", "size")
    digest = _empty_columns(np.uint64, "digest", width=(3,))
    return Table(
        _empty_columns(object, "id") | integers | _empty_columns(float, "effective") | digest
    )


def _no_parts() -> Table:
    digests = _empty_columns(np.uint64, "content") | _empty_columns(np.uint64, "digest", width=(3,))
    return Table(
        _empty_columns(np.int64, "ordinal", "size") | _empty_columns(float, "mass") | digests
    )


def _no_sources() -> Table:
    digests = _empty_columns(np.uint64, "content") | _empty_columns(
        np.uint64, "sketch", width=(SKETCH,)
    )
    return Table(_empty_columns(object, "name", "stamp", "error") | digests)


@dataclass(frozen=True, eq=False)
class Catalog:
    """The live bags of one version, in order of ordinal. ``storage/FORMAT.md`` has the columns.

    An ordinal stands for one bag with one content: a bag whose points or covariates change gets a
    new one. So whatever was computed for a bag stays valid for as long as it keeps its key.

    Attributes
    ----------
    bags : a row per bag, with each target, covariate or other field as ``field:<name>``
    parts : a row per run of a bag's points that came from one file, in stored order
    sources : a row per file that was read, or skipped
    shards : the keys that ``bags["shard"]`` indexes
    next_ordinal : the ordinal that the next new bag gets
    digests_from : the first ordinal whose derived data carries a digest
    """

    version: int = 0
    schema: Schema | None = None
    bags: Table = field(default_factory=_no_bags)
    parts: Table = field(default_factory=_no_parts)
    sources: Table = field(default_factory=_no_sources)
    shards: tuple[str, ...] = ()
    next_ordinal: int = 0
    digests_from: int = 0

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def ids(self) -> Array:
        """The bags' ids."""
        return self.bags["id"]

    @property
    def ordinals(self) -> Array:
        """The bags' ordinals, which increase."""
        return self.bags["ordinal"]

    @cached_property
    def bag_keys(self) -> Array:
        """The increasing keys that tie derived data to each bag's points and covariates."""
        hashes, fields = self.bags["digest"][:, 0].copy(), self.fields
        for name in sorted(self.roles.covariates):
            given = is_given(fields[name])  # A covariate that comes later must not change a key.
            values = fields[name][given]
            cells = hash_texts(values)[:, 0] if values.dtype == object else values.view(np.uint64)
            hashes[given] = combine_hashes(hashes[given], cells ^ hash_texts([name])[0, 0])
        digests = np.maximum(hashes >> np.uint64(64 - DIGEST_BITS), 1)
        return join_bag_keys(self.ordinals, np.where(self.ordinals < self.digests_from, 0, digests))

    @property
    def roles(self) -> Schema:
        """The schema, which is blank until the first bags are added."""
        return self.schema or Schema()

    @property
    def fields(self) -> dict[str, Array]:
        """The bag-level columns by name. One that has had no value yet is blank."""
        stored = {n[6:]: column for n, column in self.bags.items() if n.startswith("field:")}
        return {**{name: blank(np.empty(0), len(self)) for name in self.roles.fields}, **stored}

    @property
    def labelled(self) -> Array:
        """The mask of bags that have some target."""
        given = [is_given(self.fields[name]) for name in self.roles.targets]
        mask: Array = np.any([np.zeros(len(self), bool), *given], axis=0)
        return mask

    @property
    def masses(self) -> Array:
        """Each bag's total weight."""
        owners = np.searchsorted(self.ordinals, self.parts["ordinal"])
        return np.bincount(owners, self.parts["mass"], len(self))

    def subset(self, rows: Array) -> Catalog:
        """Return the catalog of the bags at some `rows`, which must stay in order."""
        bags = self.bags.take(rows)
        parts = self.parts.take(np.isin(self.parts["ordinal"], bags["ordinal"]))
        return replace(self, bags=bags, parts=parts)

    def identity(self) -> str:
        """Fingerprint the bags, their labels and their shards, but not their source files."""
        shards = np.array(self.shards, object)[self.bags["shard"]]
        return fingerprint(self.roles.to_json(), Table(self.bags, shard=shards))

    def _stored(self) -> tuple[dict[str, Array], Document]:
        """Return the arrays and attributes to store. Columns that users name get numbers."""
        arrays, names = {}, {}
        for table in _TABLES:
            for index, (name, column) in enumerate(getattr(self, table).items()):
                stored = f"{table}.{index if ':' in name else name}"
                arrays[stored], names[stored] = column, name
        return arrays, {"columns": names}


def load(store: Store, version: int | None = None) -> Catalog:
    """Load a version of the catalog, by default the newest."""
    ledger = Ledger(store, VERSIONS)
    version = ledger.head() if version is None else version
    if version == 0:
        return Catalog()
    manifest = read_manifest(store, version)
    try:
        tables = _read_tables(store, manifest["catalogs"][0])
    except DamagedError:
        tables = _read_tables(store, manifest["catalogs"][1])
    return Catalog(
        version,
        Schema.from_json(manifest["schema"]) if manifest["schema"] else None,
        **tables,
        shards=tuple(manifest["shards"]),
        next_ordinal=manifest["next_ordinal"],
        digests_from=manifest["digests_from" if "digests_from" in manifest else "next_ordinal"],
    )


def read_manifest(store: Store, version: int) -> Document:
    """Read the manifest of a version that should exist."""
    ledger = Ledger(store, VERSIONS)
    manifest = ledger.read(version)
    if manifest is None:
        raise DamagedError(ledger.key(version), "it is missing")
    return manifest


def commit(store: Store, catalog: Catalog, change: Mapping[str, object]) -> Catalog | None:
    """Commit a catalog as the version after its own. Returns None if another writer was first."""
    used, shard = np.unique(catalog.bags["shard"], return_inverse=True)
    catalog = replace(
        catalog,
        version=catalog.version + 1,
        bags=Table(catalog.bags, shard=shard),
        shards=tuple(catalog.shards[index] for index in used),
    )
    manifest = {
        "format": FORMAT_VERSION,
        "created": now(),
        "change": dict(change),
        "n_bags": len(catalog),
        "n_points": int(catalog.bags["size"].sum()),
        "next_ordinal": catalog.next_ordinal,
        "digests_from": catalog.digests_from,
        "schema": catalog.schema and catalog.schema.to_json(),
        "catalogs": write_tables(store, catalog),
        "shards": list(catalog.shards),
    }
    return catalog if Ledger(store, VERSIONS).commit(catalog.version, manifest) else None


def write_tables(store: Store, catalog: Catalog) -> list[str]:
    """Write two copies of the tables, since nothing else says which bag owns which points."""
    arrays, attributes = catalog._stored()
    keys = [f"{content_key(CATALOGS, arrays, attributes)}-{copy}" for copy in "ab"]
    for key in keys:
        store.put(key, arrays, attributes, durable=True)
    return keys


def now() -> str:
    """Return the time, as manifests record it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def _read_tables(store: Store, key: str) -> dict[str, Table]:
    arrays = store.get(key)
    tables = {table: Table() for table in _TABLES}
    for stored, name in (store.attributes(key) or {})["columns"].items():
        tables[stored.partition(".")[0]][name] = arrays[stored]
    return tables


def in_random_order(catalog: Catalog, catalog_rows: Array, seed: int) -> Array:
    """Shuffle rows in an order that the bags' content decides, so any prefix is a fair sample."""
    order: Array = catalog_rows[
        order_by_hash(catalog.bags["digest"][catalog_rows, 0], catalog.ids[catalog_rows], seed)
    ]
    return order
