"""Writing the bags' vectors and ids as a Zarr store, a folder of Parquet parts or one table.

In a folder, each file holds a fixed range of rows. So when bags are added, only the last file and
the new ones are written.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.choices import Space
from distreg_dask.artifacts.embeddings import Block, EmbeddingIndex
from distreg_dask.artifacts.keys import note_key
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import Table
from distreg_dask.output.files import output_kind, parquet_bytes, part_name, write_tables
from distreg_dask.output.folders import OutputFolder, OutputStaging, StagedFile
from distreg_dask.pipeline.embed.export import as_table, as_vectors
from distreg_dask.pipeline.outputs import claim_output, output_stamp
from distreg_dask.pipeline.run import Run
from distreg_storage import DamagedError, Store, fingerprint
from distreg_storage.chunks import ArrayLayout, encode_chunk
from distreg_storage.files import Buffers
from distreg_storage.hierarchy import consolidate
from distreg_storage.metadata import METADATA_FILE, encode_json, group_metadata

CHUNK_BYTES = 16 << 20
_MOST_CHUNK_ROWS = 1 << 16


@dataclass(frozen=True, eq=False)
class VectorTable:
    """What an output holds: the bags at `catalog_rows`, in order, as vectors of a space."""

    catalog: Catalog
    catalog_rows: Array
    space: Space

    @property
    def widths(self) -> dict[str, int]:
        """The length of each view that is a vector. A named embedding goes by that name."""
        geometry = self.space.geometry
        return {
            shown: len(geometry.centres[name])
            for shown, name in zip(self.space.weights(), geometry.weights, strict=True)
            if name in geometry.centres
        }

    @property
    def chunk_rows(self) -> int:
        """The rows of each file. Zarr pads the last chunk, so a small table gets a small one."""
        most = int(np.clip(CHUNK_BYTES // (8 * self.space.geometry.width), 1, _MOST_CHUNK_ROWS))
        return min(most, 1 << (len(self.catalog_rows) - 1).bit_length())

    def chunks(self) -> list[Array]:
        """Return the catalog rows of each file."""
        rows, step = self.catalog_rows, self.chunk_rows
        return [rows[start : start + step] for start in range(0, len(rows), step)]

    def made_from(self, rows: Array) -> str:
        """Fingerprint all that decides the content of the file that holds some catalog rows."""
        catalog = self.catalog
        bags = (catalog.bag_keys[rows], catalog.bags["digest"][rows], self.ids(rows))
        return fingerprint(self.space.name, catalog.roles.bag, self.chunk_rows, *bags)

    def ids(self, rows: Array) -> Array:
        """Return the ids at some catalog rows."""
        ids: Array = self.catalog.ids[rows].astype(object)
        return ids


# It takes the vectors, their index, and what gives a run for work on some catalog rows. It returns
# whether it had to write anything.
VectorWriter: TypeAlias = Callable[[VectorTable, EmbeddingIndex, Callable[[Array], Run]], bool]


@contextmanager
def open_vector_output(run: Run, location: str | None) -> Iterator[VectorWriter | None]:
    """Refuse an output that cannot be written, before any work, or yield what writes it."""
    if location is None:
        yield None
    elif (kind := output_kind(location, zarr=True)) == "file":
        yield partial(_write_file, run, location)
    else:
        with claim_output(run, location) as folder:
            yield partial(_write_folder, folder, _ZarrFormat if kind == "zarr" else _PartsFormat)


@dataclass(frozen=True)
class _PartsFormat:
    """Parquet files, with the ids under the name `bag` and the vectors as ``e1``, ``e2``, …."""

    bag: str
    encoder: str

    @classmethod
    def of(cls, table: VectorTable) -> _PartsFormat:
        return cls(table.catalog.roles.bag, table.space.name)

    def paths(self, number: int) -> list[str]:
        return [part_name(number)]

    def encode(self, ids: Array, vectors: Array) -> list[Buffers]:
        return [[parquet_bytes(as_table(self.bag, ids, vectors), {"encoder": self.encoder})]]

    def seal(self, table: VectorTable) -> dict[str, bytes]:
        return {}


@dataclass(frozen=True)
class _ZarrFormat:
    """A Zarr group that xarray reads as ``embedding(bag, feature)``, with two coordinates."""

    embedding: ArrayLayout
    bag: ArrayLayout

    @classmethod
    def of(cls, table: VectorTable) -> _ZarrFormat:
        count, width, rows = len(table.catalog_rows), table.space.geometry.width, table.chunk_rows
        return cls(
            ArrayLayout("float64", (count, width), rows), ArrayLayout("string", (count,), rows)
        )

    def paths(self, number: int) -> list[str]:
        return [f"{name}/{layout.chunk_name(number)}" for name, layout in vars(self).items()]

    def encode(self, ids: Array, vectors: Array) -> list[Buffers]:
        return [encode_chunk(self.embedding, vectors), encode_chunk(self.bag, ids)]

    def seal(self, table: VectorTable) -> dict[str, bytes]:
        views = np.repeat(np.array([*table.widths], object), [*table.widths.values()])
        view = ArrayLayout("string", views.shape, len(views))
        # Zarr reads a lost chunk as the fill value, which must not pass for a vector.
        values = {"fill_value": "NaN", "attributes": {"coordinates": "view"}}
        arrays = {
            "embedding": self.embedding.metadata() | {"dimension_names": ["bag", "feature"]},
            "bag": self.bag.metadata() | {"dimension_names": ["bag"]},
            "view": view.metadata() | {"dimension_names": ["feature"]},
        }
        arrays["embedding"] |= values
        root = group_metadata({"encoder": table.space.name})
        return {
            f"view/{view.chunk_name(0)}": b"".join(encode_chunk(view, views)),
            **{f"{name}/{METADATA_FILE}": encode_json(about) for name, about in arrays.items()},
            METADATA_FILE: encode_json(root | {"consolidated_metadata": consolidate(arrays)}),
        }


def _write_folder(
    folder: OutputFolder,
    kind: type[_PartsFormat | _ZarrFormat],
    table: VectorTable,
    index: EmbeddingIndex,
    working_on: Callable[[Array], Run],
) -> bool:
    form, chunks = kind.of(table), table.chunks()
    made_from = [table.made_from(rows) for rows in chunks]
    wanted = {path: name for number, name in enumerate(made_from) for path in form.paths(number)}
    seal = form.seal(table)
    if folder.is_whole(wanted, seal):
        return False
    folder.begin()
    if stale := [
        number
        for number, name in enumerate(made_from)
        if not all(folder.holds(path, name) for path in form.paths(number))
    ]:
        run = working_on(np.concatenate([chunks[number] for number in stale]))
        work = partial(_write_chunk, run.store, table.space.geometry.weights, form, folder.staging)
        tasks = (
            (number, table.ids(chunks[number]), index.block(table.catalog.bag_keys[chunks[number]]))
            for number in stale
        )
        for staged in run.map("Writing", work, tasks, [len(chunks[number]) for number in stale]):
            folder.receive(staged)
    folder.publish(wanted, seal)
    return True


def _write_chunk(
    store: Store,
    weights: Mapping[str, float],
    form: _PartsFormat | _ZarrFormat,
    staging: OutputStaging,
    task: tuple[int, Array, Block],
) -> list[StagedFile]:
    number, ids, block = task
    contents = form.encode(ids, as_vectors(block.read(store), weights))
    return list(map(staging.put, form.paths(number), contents))


def _write_file(
    run: Run,
    location: str,
    table: VectorTable,
    index: EmbeddingIndex,
    working_on: Callable[[Array], Run],
) -> bool:
    """Write one table in this process, since a file can have only one writer."""
    key, chunks = note_key(f"embed-{fingerprint(location)}"), table.chunks()
    made_from = fingerprint([table.made_from(rows) for rows in chunks])
    with suppress(DamagedError):
        if run.store.read(key) == {"made_from": made_from, "output": output_stamp(location)}:
            return False

    def part(rows: Array) -> Table:
        views = index.block(table.catalog.bag_keys[rows]).read(run.store)
        vectors = as_vectors(views, table.space.geometry.weights)
        return as_table(table.catalog.roles.bag, table.ids(rows), vectors)

    write_tables(map(part, chunks), location, {"encoder": table.space.name})
    run.store.write(key, {"made_from": made_from, "output": output_stamp(location)})
    return True
