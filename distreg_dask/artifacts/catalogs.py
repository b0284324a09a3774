"""A version of the data: which bags there are, where their points lie, and their labels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from itertools import count, pairwise
from typing import Any

import numpy as np

from distreg_dask.artifacts.chains import Chain
from distreg_dask.artifacts.keys import DIGEST_BITS, VERSIONS, join_bag_keys
from distreg_dask.artifacts.segments import fingerprint_table
from distreg_dask.core.arrays import Array
from distreg_dask.core.hashing import order_by_hash
from distreg_dask.core.labels import is_given
from distreg_dask.core.table import TEXT, Table, blank, constant, is_among, pick, positions, slices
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
        "id": TEXT,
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
        **dict.fromkeys(("number", "contradicts", "undo_from", "read_in"), np.int64),
        **dict.fromkeys(("kind", "name", "path", "stamp", "digest", "state"), object),
        **dict.fromkeys(("decision", "subject", "reason"), object),
        "shares": bool,
        **dict.fromkeys(("first", "last"), float),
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
    """Return one of a catalog's tables with its fixed columns, filled with zeros and blanks."""
    kinds = {c: kind if isinstance(kind, tuple) else (kind,) for c, kind in _COLUMNS[name].items()}
    return Table(
        (column, np.full(rows, "", object) if dtype is object else np.zeros((rows, *width), dtype))
        for column, (dtype, *width) in kinds.items()
    )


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
    open_from : the time from which windows were open when that was last judged
    removed_before : the time before which windows were removed, and scheduled runs take none in
    chain : the tables of `version` as they are stored, with which `commit` compares these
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
    open_from: float | None = None
    removed_before: float | None = None
    chain: Chain = field(default_factory=Chain, repr=False)

    def __post_init__(self) -> None:
        if self.ids.dtype != TEXT:
            object.__setattr__(self, "bags", Table(self.bags, id=self.ids.astype(TEXT)))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def ids(self) -> Array:
        """The bags' ids, as `TEXT`."""
        return self.bags["id"]

    @property
    def ordinals(self) -> Array:
        """The bags' ordinals, which increase."""
        return self.bags["ordinal"]

    @cached_property
    def bag_keys(self) -> Array:
        """The increasing keys that tie derived data to each bag's points and covariates."""
        bag_keys, fields = np.empty(len(self), np.int64), self.fields
        for rows in slices(len(self)):
            hashes, ordinals = self.bags["digest"][rows, 0].copy(), self.ordinals[rows]
            for name in sorted(self.roles.covariates):
                # A covariate that comes later must not change a key.
                values = fields[name][rows][given := is_given(fields[name][rows])]
                cells = hash_texts(values)[:, 0] if values.dtype == object else values.view("u8")
                hashes[given] = combine_hashes(hashes[given], cells ^ hash_texts([name])[0, 0])
            digests = np.maximum(hashes >> np.uint64(64 - DIGEST_BITS), 1)
            digests[ordinals < self.digests_from] = 0
            bag_keys[rows] = join_bag_keys(ordinals, digests)
        return bag_keys

    @property
    def roles(self) -> Schema:
        """The schema, which is blank until the first bags are added."""
        return self.schema or Schema()

    @property
    def fields(self) -> dict[str, Array]:
        """The bag-level columns by name. One that has had no value yet is blank."""
        stored = {n[6:]: column for n, column in self.bags.items() if n.startswith("field:")}
        return {**dict.fromkeys(self.roles.fields, constant(np.nan, len(self))), **stored}

    @property
    def labelled(self) -> Array:
        """The mask of bags that have some target."""
        given = [is_given(self.fields[name]) for name in self.roles.targets]
        mask: Array = np.any([np.zeros(len(self), bool), *given], axis=0)
        return mask

    @property
    def times(self) -> Array:
        """Each bag's time in seconds, which is NaN if it has none."""
        return self.fields[self.roles.time] if self.roles.time else constant(np.nan, len(self))

    @property
    def is_open(self) -> Array:
        """The mask of the bags whose windows have not closed."""
        if self.open_from is None:
            return constant(False, len(self))
        return self.times >= self.open_from

    @property
    def waiting(self) -> Array:
        """The mask of the bags that are not used as yet: open windows, and too small bags."""
        least = self.roles.min_points
        return self.is_open | (self.bags["size"] < least) if least else self.is_open

    def usable(self, name: str) -> Array:
        """Return a field, with blanks for the bags that are `waiting`."""
        column, waiting = self.fields[name], self.waiting
        return np.where(waiting, blank(column, 1), column) if waiting.any() else column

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

    @property
    def nbytes(self) -> int:
        """About how much memory the tables and the bag keys take. Columns may share theirs."""
        columns = {id(c): c for name in _COLUMNS for c in getattr(self, name).values()}
        own = (column for column in columns.values() if column.strides[0])
        return 8 * len(self) + sum(column.nbytes + _long_text_bytes(column) for column in own)

    def rows_of(self, ids: Array) -> Array:
        """Return the row of the bag with each id, or -1 where there is none."""
        return np.arange(len(self)) if ids is self.ids else positions(ids, self.ids)

    def subset(self, rows: Array) -> Catalog:
        """Return the catalog of the bags at some `rows`, which must stay in order."""
        bags = self.bags.pick(rows)
        parts = self.parts.pick(is_among(self.parts["ordinal"], bags["ordinal"]))
        return replace(self, bags=bags, parts=parts)

    def identity(self) -> str:
        """Fingerprint the bags, their labels and their shards, but not their source files."""
        homes = np.array([int(fingerprint(key)[:16], 16) for key in self.shards], np.uint64)
        bags = Table(self.bags, shard=homes[self.bags["shard"]])
        bags |= {"open": is_open} if (is_open := self.is_open).any() else {}
        return fingerprint(self.roles.to_json(), fingerprint_table(bags))

    def fingerprint(self) -> str:
        """Fingerprint all that a commit would store."""
        others = {name: getattr(self, name) for name in _COLUMNS if name != "bags"}
        filled = {name: fingerprint_table(table) for name, table in others.items() if table.height}
        return fingerprint(self.identity(), filled)


def _long_text_bytes(column: Array) -> int:
    """Count the characters of `TEXT` that is too long to lie in its array."""
    lengths = np.strings.str_len(column) if column.dtype == TEXT else np.zeros(0, int)
    return int(lengths.sum(where=lengths > 15))


def load(store: Store, version: int | None = None) -> Catalog:
    """Load a version of the catalog, by default the newest. Its arrays are read-only."""
    version = Ledger(store, VERSIONS).head() if version is None else version
    if version == 0:
        return Catalog()
    manifest = read_manifest(store, version)
    return _catalog_of(version, manifest, Chain.read(store, segments_of(manifest)))


def _catalog_of(version: int, manifest: Document, chain: Chain) -> Catalog:
    """Complete stored tables: one that is not stored is empty, and such a column is 0."""
    tables = {name: Table(chain.tables.get(name, {})) for name in _COLUMNS}
    for name, table in tables.items():
        for column, zero in zero_table(name, 1).items():
            table.setdefault(column, np.broadcast_to(zero, (table.height, *zero.shape[1:])))
    keys = manifest.get("shards", ())  # Format 1 lists them in the manifest.
    if (shards := chain.tables.get("shards")) is not None:
        keys, numbers = shards["key"], shards["number"]
        if not np.array_equal(numbers, np.arange(len(numbers))):
            tables["bags"]["shard"] = np.searchsorted(numbers, tables["bags"]["shard"])
    return Catalog(
        version,
        Schema.from_json(manifest["schema"]) if manifest["schema"] else None,
        **tables,
        shards=tuple(keys),
        next_ordinal=manifest["next_ordinal"],
        digests_from=manifest["digests_from" if "digests_from" in manifest else "next_ordinal"],
        open_from=manifest.get("open_from"),
        removed_before=manifest.get("removed_before"),
        chain=chain,
    )


def read_manifest(store: Store, version: int) -> Document:
    """Read the manifest of a version that should exist."""
    ledger = Ledger(store, VERSIONS)
    manifest = ledger.read(version)
    if manifest is None:
        raise DamagedError(ledger.key(version), "it is missing")
    return manifest


def segments_of(manifest: Document) -> list[list[str]]:
    """Return the two keys of each of a version's segments, the base first."""
    return list(manifest["segments"]) if "segments" in manifest else [manifest["catalogs"]]


def commit(store: Store, catalog: Catalog, change: Mapping[str, object]) -> Catalog | None:
    """Commit a catalog as the version after its own, writing only what differs from that one.

    Returns None if another writer was first.
    """
    ledger, parent = Ledger(store, VERSIONS), catalog.chain
    earlier = ledger.read(catalog.version) if catalog.version else {"segments": []}
    if earlier is None or segments_of(earlier) != parent.copies:
        store.forget()  # Garbage collection has freed or rewritten it since it was loaded.
        return None
    tables, created = _stored_tables(catalog, earlier), now()
    changes = parent.compare(tables)
    chain = parent.extend(store, tables, changes)
    removed_since = None
    if len(chain.stored) > 1:
        removes = _removes_bags(parent, tables, changes)
        removed_since = earlier.get("removed_since") or (created if removes else None)
    manifest = {
        "format": FORMAT_VERSION,
        "created": created,
        "change": dict(change),
        "n_bags": len(catalog),
        "n_points": int(catalog.bags["size"].sum()),
        "next_ordinal": catalog.next_ordinal,
        "digests_from": catalog.digests_from,
        "open_from": catalog.open_from,
        "removed_before": catalog.removed_before,
        "schema": catalog.schema and catalog.schema.to_json(),
        "segments": chain.copies,
        "removed_since": removed_since,
    }
    version = catalog.version + 1
    return _catalog_of(version, manifest, chain) if ledger.commit(version, manifest) else None


def to_erase(store: Store, kept: Iterable[int], grace: timedelta) -> list[tuple[int, int]]:
    """Return the `kept` versions to store again, so that their segments lose removed bags.

    Each comes with the kept version before it, or 0. They start at the first in whose segments a
    removed bag has lain for the time of `grace`, since later ones may share those segments.
    """
    kept = sorted(kept)
    due = [version for version, since in unerased(store, kept).items() if has_passed(since, grace)]
    return [(later, before) for before, later in pairwise([0, *kept]) if due and later >= due[0]]


def unerased(store: Store, kept: Iterable[int]) -> dict[int, str]:
    """Return the `kept` versions whose segments hold a removed bag, and since when they have."""
    found, shared = {}, []
    for version in sorted(kept):
        manifest = read_manifest(store, version)
        since, stored = manifest.get("removed_since"), segments_of(manifest)
        # The last segment has live rows only, and what an earlier version needs stays anyway.
        if since and not all(copies in shared for copies in stored[:-1]):
            found[version] = since
        shared = stored
    return found


def has_passed(since: str, grace: timedelta) -> bool:
    """Return whether a time that a manifest records is at least `grace` ago."""
    return datetime.now(UTC) - datetime.fromisoformat(since) >= grace


def store_again(store: Store, version: int, previous: int, confirm: Callable[[], None]) -> None:
    """Store a version as one delta on a `previous` one, or a base, under an exclusive lease."""
    manifest, parent = read_manifest(store, version), load(store, previous).chain
    tables = _stored_tables(load(store, version), manifest)
    chain = parent.extend(store, tables, parent.compare(tables), merge=False)
    confirm()
    stored = {"segments": chain.copies, "removed_since": manifest["created"] if previous else None}
    Ledger(store, VERSIONS).rewrite(version, manifest | stored)


def _stored_tables(catalog: Catalog, earlier: Document) -> dict[str, Table]:
    """Return the tables to store, with one of the shards that are in use.

    A stored bag names its shard by a number that lasts, so that dropping one shard does not change
    the rows of all the bags in later ones. `earlier` is the manifest of the catalog's version.
    """
    known = {key: number for number, key in enumerate(earlier.get("shards", ()))}
    if (shards := catalog.chain.tables.get("shards")) is not None:
        known = dict(zip(shards["key"], shards["number"].tolist(), strict=True))
    homes, unused = catalog.bags["shard"], count(max(known.values(), default=-1) + 1)
    numbers, keys = np.arange(len(catalog.shards)), {}
    for index in np.flatnonzero(np.bincount(homes)):
        key = catalog.shards[index]
        numbers[index] = known[key] = known[key] if key in known else next(unused)
        keys[known[key]] = key
    tables = {name: getattr(catalog, name) for name in _COLUMNS}
    if not np.array_equal(numbers, np.arange(len(numbers))):
        tables["bags"] = Table(catalog.bags, shard=numbers[homes])
    used = sorted(keys)
    shards = Table(number=np.array(used, np.int64), key=np.array([*map(keys.get, used)], object))
    return tables | {"shards": shards}


def _removes_bags(parent: Chain, tables: Mapping[str, Table], changes: Mapping[str, Array]) -> bool:
    """Return whether a change drops a row that names a bag which the study does not have."""
    for name, sources in changes.items():
        if (ids := parent.tables.get(name, Table()).get("id")) is not None:
            dropped = np.ones(len(ids), bool)
            dropped[sources[sources >= 0]] = False
            if dropped.any() and (positions(ids[dropped], tables["bags"]["id"]) < 0).any():
                return True
    return False


def now() -> str:
    """Return the time, as manifests record it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def in_random_order(catalog: Catalog, catalog_rows: Array, seed: int) -> Array:
    """Shuffle rows in an order that the bags' content decides, so any prefix is a fair sample."""
    digests, ids = (pick(c, catalog_rows) for c in (catalog.bags["digest"][:, 0], catalog.ids))
    order: Array = catalog_rows[order_by_hash(digests, ids, seed)]
    return order
