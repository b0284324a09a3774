"""Checking that linked stores still hold the study's bags, so that no answer is stale.

Stored embeddings would otherwise hide a change. The check lists each store, and reads again only
the bags that lie in files with new stamps. Appending to a store rewrites some old bags' chunks, and
those bags pass, since their digests are the same.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from distreg_dask.artifacts import links, shards
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import is_link
from distreg_dask.artifacts.links import Link, SourceChanged
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import grouped
from distreg_dask.errors import InputError
from distreg_dask.pipeline.run import Run
from distreg_dask.readers.formats.arrays.stores import ForeignZarr
from distreg_dask.readers.linking.reader import LinkReader, source_at
from distreg_dask.readers.linking.summary import changed_bags
from distreg_storage import DamagedError, Store


@dataclass(frozen=True, eq=False)
class BrokenLink:
    """A link, the `ids` of its live bags that its store no longer has, and any `fault` met."""

    key: str
    store_name: str
    ids: Array
    fault: str


def require_unchanged(run: Run, catalog: Catalog) -> None:
    """Raise `SourceChanged` if any linked bag differs from what the catalog says. Once a run."""
    keys = [key for key in catalog.shards if is_link(key) and key not in run.checked_links]
    if not keys:
        return
    found = links.load_all(run.store, keys)
    if damaged := set(keys) - {link.key for link in found}:
        for key, rows in _live_rows(catalog).items():
            if key in damaged:
                raise shards.DamagedPoints.of(catalog.ids[rows], f"{key} cannot be read")
    if broken := find_broken(run, catalog, found):
        name = broken[0].store_name
        same_store = [each for each in broken if each.store_name == name]
        ids = np.concatenate([each.ids for each in same_store])
        raise SourceChanged.of(name, ids, max(each.fault for each in same_store))
    run.checked_links.update(keys)


def find_broken(
    run: Run, catalog: Catalog, found: list[Link], read_all: bool = False
) -> list[BrokenLink]:
    """Compare some of a catalog's links with their stores. `read_all` trusts no file's stamp."""
    stores, suspects = _OpenStores(), []
    for link in found:
        stamps = stores.stamps_of(link)
        if read_all or stamps != link.stamps or not stores.is_described_by(link):
            suspects.append((link, stamps))
    live = _live_rows(catalog) if suspects else {}
    tasks = [
        (link, stamps, np.sort(catalog.bags["row"][live[link.key]]))
        for link, stamps in suspects
        if link.key in live
    ]
    work = partial(_compare, run.store, read_all)
    results = run.map("Checking links", work, tasks, [len(rows) for *_, rows in tasks])
    return [broken for broken in results if len(broken.ids)]


def _live_rows(catalog: Catalog) -> dict[str, Array]:
    """Return the catalog rows of each shard's bags. A key that came in twice has two numbers."""
    keys, numbers = np.unique(catalog.shards, return_inverse=True)
    return {str(keys[key]): rows for key, rows in grouped(numbers[catalog.bags["shard"]])}


class _OpenStores:
    """Lists each store once, and reads its metadata once for each way of reading it."""

    def __init__(self) -> None:
        self._open = cache(self._open_store)
        self._readers: dict[str, LinkReader] = {}
        self._members: dict[str, dict[str, list[str]]] = {}

    def stamps_of(self, link: Link) -> dict[str, str]:
        """Return the present stamps of a link's files. A store that has gone has no files."""
        reader, keys = self._reader(link), list(link.stamps)
        with suppress(InputError), reader.translating_errors():
            if members := link.about["members"]:
                if link.location not in self._members:
                    files = reader.store.member_files(reader.recipe.arrangement)
                    self._members[link.location] = files
                keys += [key for m in members for key in self._members[link.location].get(m, ())]
            return {key: reader.store.stamps.get(key, "") for key in keys}
        return dict.fromkeys(keys, "")

    def is_described_by(self, link: Link) -> bool:
        """Return whether a store's metadata still gives a link's files the same meaning."""
        reader = self._reader(link)
        with suppress(InputError), reader.translating_errors():
            has_them = bool(link.about["members"]) or reader.collection.still_has(link.outline)
            return has_them and reader.signatures == link.about["signatures"]
        return False

    def _reader(self, link: Link) -> LinkReader:
        if (name := f"{link.location} {link.about['recipe']}") not in self._readers:
            source = source_at(link.location)
            self._readers[name] = LinkReader(source, link.recipe, self._open(link.location))
        return self._readers[name]

    @staticmethod
    def _open_store(location: str) -> ForeignZarr:
        source = source_at(location)
        return ForeignZarr(source.filesystem, source.path)


def _compare(
    store: Store, read_all: bool, task: tuple[Link, Mapping[str, str], Array]
) -> BrokenLink:
    link, stamps, rows = task
    reader = LinkReader(source_at(link.location), link.recipe, is_tolerant=True)
    name = reader.source.display_name
    try:
        old = link.summary(store)
    except DamagedError as error:
        raise shards.DamagedPoints(
            f"The link to {name} is damaged ({error}). Add that store again with --link."
        ) from None
    changed, fault = changed_bags(
        reader, replace(old, signatures={}) if read_all else old, stamps, rows
    )
    return BrokenLink(link.key, name, old.table["id"][changed], fault)
