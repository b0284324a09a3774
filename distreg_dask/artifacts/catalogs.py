"""A version of the data: which bags there are, where their points lie, and their labels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any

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

# The fixed columns of each table, as a type or as a (type, width). ``storage/FORMAT.md`` explains.
_PART = {"size": np.int64, "mass": float, "content": np.uint64, "digest": (np.uint64, 3)}
_PROVENANCE = {"origin": np.int64, "since": np.int64}
_DISPLACEMENT = {"id": object, "by": np.int64, "until": np.int64, "time": float}
_COLUMNS: dict[str, dict[str, Any]] = {
    "bags": {
        "id": object,
        **dict.fromkeys(("ordinal", "shard", "row", "size"), np.int64),
        "effective": float,
        "digest": (np.uint64, 3),
    },
    "parts": {"ordinal": np.int64, **_PART, **_PROVENANCE},
    "sources": {
        **dict.fromkeys(("name", "stamp", "error"), object),
        "content": np.uint64,
        "sketch": (np.uint64, SKETCH),
    },
    "files": {
        **dict.fromkeys(("number", "undo_from"), np.int64),
        **dict.fromkeys(("kind", "name", "path", "stamp", "digest", "state"), object),
        **dict.fromkeys(("decision", "subject", "reason"), object),
        "shares": bool,
    },
    "statements": {**dict.fromkeys(("bag", "field", "value"), np.uint64), **_PROVENANCE},
    "overruled": {"id": object, **_PART, "origin": np.int64},
    "displaced_parts": {
        **_DISPLACEMENT,
        **_PART,
        **_PROVENANCE,
        "lost": bool,
        "key": object,
        "row": np.int64,
    },
    "displaced_fields": {**_DISPLACEMENT, "field": object, "value": object},
}


def zero_table(name: str, rows: int = 0) -> Table:
    """Return one of a catalog's tables with its fixed columns, filled with zeros."""
    kinds = {c: kind if isinstance(kind, tuple) else (kind,) for c, kind in _COLUMNS[name].items()}
    return Table({c: np.zeros((rows, *width), dtype) for c, (dtype, *width) in kinds.items()})


@dataclass(frozen=True, eq=False)
class Catalog:
    """The live bags of one version, in order of ordinal. ``storage/FORMAT.md`` has the columns.

    An ordinal stands for one bag with one content: a bag whose points or covariates change gets a
    new one. So whatever was computed for a bag stays valid for as long as it keeps its key.

    Attributes
    ----------
    bags : a row per bag, with each target, covariate or other field as ``field:<name>``
    parts : a row per run of a bag's points that came from one file, in stored order
    sources : a row per file whose rows were taken in, so that ``add --append`` can recognise it
    files : a row per file that scheduled runs follow. The ``origin`` of a part or a statement is
        the ``number`` of its file, or 0 if it came by hand
    statements : what each of those files says of each bag's fields, as hashes
    overruled : the parts that were removed or replaced by hand, and must not come back
    displaced_parts, displaced_fields : what scheduled runs removed or replaced, and can restore
    shards : the keys that ``bags["shard"]`` indexes
    next_ordinal : the ordinal that the next new bag gets
    digests_from : the first ordinal whose derived data carries a digest
    """

    version: int = 0
    schema: Schema | None = None
    bags: Table = field(default_factory=partial(zero_table, "bags"))
    parts: Table = field(default_factory=partial(zero_table, "parts"))
    sources: Table = field(default_factory=partial(zero_table, "sources"))
    files: Table = field(default_factory=partial(zero_table, "files"))
    statements: Table = field(default_factory=partial(zero_table, "statements"))
    overruled: Table = field(default_factory=partial(zero_table, "overruled"))
    displaced_parts: Table = field(default_factory=partial(zero_table, "displaced_parts"))
    displaced_fields: Table = field(default_factory=partial(zero_table, "displaced_fields"))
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

    @property
    def part_ids(self) -> Array:
        """The id of the bag that each part belongs to."""
        ids: Array = self.ids[np.searchsorted(self.ordinals, self.parts["ordinal"])]
        return ids

    def subset(self, rows: Array) -> Catalog:
        """Return the catalog of the bags at some `rows`, which must stay in order."""
        bags = self.bags.take(rows)
        parts = self.parts.take(np.isin(self.parts["ordinal"], bags["ordinal"]))
        return replace(self, bags=bags, parts=parts)

    def identity(self) -> str:
        """Fingerprint the bags, their labels and their shards, but not their source files."""
        shards = np.array(self.shards, object)[self.bags["shard"]]
        return fingerprint(self.roles.to_json(), Table(self.bags, shard=shards))

    def fingerprint(self) -> str:
        """Fingerprint all that a commit would store."""
        others = [getattr(self, table) for table in _COLUMNS if table != "bags"]
        return fingerprint(self.identity(), [t for t in others if len(next(iter(t.values())))])

    def _stored(self) -> tuple[dict[str, Array], Document]:
        """Return the arrays and attributes to store. Columns that users name get numbers."""
        arrays, names = {}, {}
        for table in _COLUMNS:
            for index, (name, column) in enumerate(getattr(self, table).items()):
                if len(column) or table in ("bags", "parts"):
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
    """Read the tables. One that is not stored is empty, and a column that is not stored is 0."""
    arrays = store.get(key)
    tables = {table: Table() for table in _COLUMNS}
    for stored, name in (store.attributes(key) or {})["columns"].items():
        tables[stored.partition(".")[0]][name] = arrays[stored]
    heights = {name: len(next(iter(table.values()), ())) for name, table in tables.items()}
    return {name: Table(zero_table(name, heights[name]) | tables[name]) for name in tables}


def in_random_order(catalog: Catalog, catalog_rows: Array, seed: int) -> Array:
    """Shuffle rows in an order that the bags' content decides, so any prefix is a fair sample."""
    order: Array = catalog_rows[
        order_by_hash(catalog.bags["digest"][catalog_rows, 0], catalog.ids[catalog_rows], seed)
    ]
    return order
