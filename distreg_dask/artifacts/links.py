"""Links: small objects that stand, in the place of a shard, for bags in a user's Zarr store.

Nothing here, or anywhere else, writes to that store.
"""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import is_link, link_key
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.table import Table
from distreg_dask.errors import InputError, RunError, counted, listing, without_secrets
from distreg_dask.readers.formats.arrays.collection import BagRange
from distreg_dask.readers.linking.reader import LinkReader, LinkRecipe, source_at
from distreg_dask.readers.linking.summary import LinkSummary
from distreg_storage import DamagedError, Document, Store, ZarrStore

REMEDY = (
    "Restore the store, take what it now holds with `distreg add STUDY STORE --link --replace`, or "
    "`distreg remove` those bags."
)


class SourceChanged(RunError):
    """A linked store no longer holds the points that the study took it to have."""

    @classmethod
    def of(cls, name: str, ids: Array, fault: str = "") -> SourceChanged:
        """Return the error that names the store and the bags, with any `fault` that was met."""
        return cls(
            f"{counted(len(ids), 'bag')} ({listing(ids)}) changed or vanished in the linked store "
            f"{name}. {fault + ' ' if fault else ''}{REMEDY}"
        )


@dataclass(frozen=True, eq=False)
class Link:
    """The record of a link, without its arrays.

    Attributes
    ----------
    about : the record, which ``storage/FORMAT.md`` describes
    location : where the user's store is now
    """

    key: str
    about: Document
    location: str

    @classmethod
    def load(cls, store: Store, key: str, locate: Callable[..., str] | None = None) -> Link:
        """Read a link's record, or raise `DamagedError`."""
        about = store.attributes(key)
        if about is None:
            raise DamagedError(key, "it is missing")
        location = (locate or _locate)(about["location"], about["relative"], _root_of(store))
        return cls(key, about, location)

    @property
    def first(self) -> int:
        """The position of its first bag in the store."""
        return int(self.about["first"])

    @property
    def count(self) -> int:
        """The number of its bags."""
        return int(self.about["count"])

    @property
    def division(self) -> str:
        """What divides the store's points into bags, as in `Arrangement`."""
        return str(self.about["recipe"]["arrangement"]["division"])

    @cached_property
    def recipe(self) -> LinkRecipe:
        """How its store is read."""
        return LinkRecipe.from_json(self.about["recipe"])

    @property
    def stamps(self) -> Mapping[str, str]:
        """The stamps that its files had."""
        stamps: Mapping[str, str] = self.about["stamps"]
        return stamps

    @property
    def outline(self) -> BagRange:
        """Its range with only the first and the last offset right, which tells its files."""
        start, stop = self.about["rows"]
        return self._range(np.append(np.full(self.about["count"], start), stop))

    def bags(self, store: Store) -> BagRange:
        """Read its range."""
        return self._range(store.get(self.key, ["offsets"])["offsets"])

    def summary(self, store: Store) -> LinkSummary:
        """Read all that it remembers of its bags."""
        arrays = store.get(self.key)
        bags = self._range(arrays["offsets"])
        size = arrays.get("size", np.diff(bags.offsets))
        table = Table(
            id=arrays["id"],
            size=size,
            mass=arrays.get("mass", size.astype(float)),
            effective=arrays.get("effective", size.astype(float)),
            digest=arrays["digest"],
            dropped=arrays.get("dropped", np.zeros(len(size))).astype(bool),
        )
        table |= {f"field:{n}": arrays[f"fields.{i}"] for i, n in enumerate(self.about["fields"])}
        return LinkSummary(bags, table, self.about["signatures"], self.stamps, arrays["sketch"])

    def read(self, store: Store, rows: Array, ids: Array) -> BagArray:
        """Read the bags at increasing `rows` from the user's store, and check their digests."""
        bags, expected = self.bags(store), store.get(self.key, ["digest"])["digest"][rows]
        reader = LinkReader(source_at(self.location), self.recipe, is_tolerant=True)
        try:
            with reader.translating_errors():
                read, digests = reader.read(bags, rows)
        except InputError as error:
            raise SourceChanged.of(reader.source.display_name, ids, str(error)) from None
        if (differs := (digests != expected).any(axis=1)).any():
            raise SourceChanged.of(reader.source.display_name, ids[differs])
        return read

    def _range(self, offsets: Array) -> BagRange:
        about = self.about
        return BagRange(self.recipe.arrangement, about["first"], offsets, about["members"])


def load_all(store: Store, keys: Iterable[str]) -> list[Link]:
    """Load the links among some keys of shards, in order, and leave out any that are damaged."""
    locate, found = cache(_locate), []
    for key in store.prefetching([key for key in keys if is_link(key)]):
        with suppress(DamagedError):
            found.append(Link.load(store, key, locate))
    return found


def linked_parts(catalog: Catalog) -> Array:
    """Return the mask of the rows of ``catalog.parts`` whose points lie in a user's store."""
    linked = np.array([is_link(key) for key in catalog.shards], bool)
    if not linked.any():
        return np.zeros(catalog.parts.height, bool)
    owners = np.searchsorted(catalog.ordinals, catalog.parts["ordinal"])
    mask: Array = linked[catalog.bags["shard"][owners]]
    return mask


def write(
    store: Store, location: str, recipe: LinkRecipe, summary: LinkSummary, writer: str
) -> str:
    """Store a link, and return its key, which no other `writer`'s can have.

    A column that follows from the others is left out.
    """
    bags, table = summary.bags, summary.table
    arrays = {"offsets": bags.offsets, "sketch": summary.sketch}
    arrays |= {name: table[name] for name in ("id", "digest")}
    implied: dict[str, Any] = dict.fromkeys(("mass", "effective"), table["size"])
    implied |= {"size": np.diff(bags.offsets), "dropped": False}
    for name in (name for name, usual in implied.items() if (table[name] != usual).any()):
        arrays[name] = table[name].astype(np.int32) if name == "dropped" else table[name]
    fields = sorted(name for name in table if name.startswith("field:"))
    arrays |= {f"fields.{index}": table[name] for index, name in enumerate(fields)}
    about = {
        "location": location,
        "relative": _relative(location, _root_of(store)),
        "recipe": recipe.to_json(),
        "first": bags.first,
        "count": len(bags),
        "rows": bags.offsets[[0, -1]].tolist(),
        "members": list(bags.members),
        "fields": [name[6:] for name in fields],
        "signatures": dict(summary.signatures),
        "stamps": dict(summary.stamps),
        "writer": writer,
    }
    key = link_key(arrays, about)
    store.put(key, arrays, about, durable=True)
    return key


def _locate(location: str, relative: str | None, root: str) -> str:
    """Return where a store is: beside the study if it has moved along with it, or where it was."""
    scheme, path = _split_root(root)
    moved = scheme + posixpath.normpath(posixpath.join(path, relative or ""))
    if relative is None or not root or moved == location:
        return location
    source = source_at(moved)
    return moved if source.filesystem.exists(source.path) else location


def _root_of(store: Store) -> str:
    return without_secrets(store.files.root) if isinstance(store, ZarrStore) else ""


def _split_root(location: str) -> tuple[str, str]:
    """Split a location into its scheme, which is "" on a disk, and its absolute path."""
    scheme, separator, path = location.partition("://")
    return (f"{scheme}:/", f"/{path}") if separator else ("", location)


def _relative(location: str, root: str) -> str | None:
    """Return the path from a study to a store, if they are in the same file system."""
    (scheme, path), (own_scheme, own_path) = _split_root(location), _split_root(root)
    return posixpath.relpath(path, own_path) if root and scheme == own_scheme else None
