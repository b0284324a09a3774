"""A study's embeddings and Gram matrix, a block at a time, for use outside distreg."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.embeddings import Block
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.encoder import Geometry
from distreg_dask.core.hilbert import Embedded, Vectors
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.table import Table
from distreg_dask.errors import InputError
from distreg_dask.pipeline.embed.bags import embed_in_space, embeddable
from distreg_dask.pipeline.ingest.links.checks import require_unchanged
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_storage import Store

_NYSTROM_BAGS = 2048


def as_vectors(views: Mapping[str, Embedded], weights: Mapping[str, float]) -> Array:
    """Concatenate the views, uncentred, and scaled so that Euclidean distance is the model's."""
    columns = []
    for view_name, weight in weights.items():
        view = views[view_name]
        if not isinstance(view, Vectors):
            raise InputError(
                "This embedding has distances, but no Euclidean vectors. Name another embedding, "
                "such as 'mean' or 'sliced'."
            )
        columns.append(view.values.astype(np.float64) * np.sqrt(weight))
    return np.hstack(columns)


def as_table(bag: str, ids: Array, vectors: Array) -> Table:
    """Return the ids under the name `bag`, and the vectors as the columns ``e1``, ``e2``, …."""
    columns = {f"e{number}": column for number, column in enumerate(vectors.T, 1)}
    return Table({f"{bag}_" if bag in columns else bag: ids, **columns})


@dataclass(frozen=True, eq=False)
class NystromFeatures:
    """Coordinates for a view that has no vectors: its projection on the span of some bags."""

    basis: Embedded
    whitener: Array

    @classmethod
    def of(cls, basis: Embedded) -> NystromFeatures:
        """Find orthonormal coordinates in which the `basis` bags keep their distances."""
        values, vectors = np.linalg.eigh(_inner_products(basis, basis))
        kept = values > 1e-13 * values[-1]
        return cls(basis, (vectors[:, kept] / np.sqrt(values[kept]))[:, ::-1])

    def coordinates(self, bags: Embedded) -> Vectors:
        """Return the coordinates of any bags."""
        return Vectors(_inner_products(bags, self.basis) @ self.whitener)


def _inner_products(rows: Embedded, columns: Embedded) -> Array:
    squared = rows.squared_distances(columns, np.float64)
    return Kernel("linear", 1.0).apply(squared, rows.squared_norms(), columns.squared_norms())


@dataclass(frozen=True, eq=False)
class StudyEmbeddings:
    """Every bag of a study in the space of a model, cut into `blocks`."""

    store: Store
    geometry: Geometry
    ids: Array
    blocks: list[Block]
    features: Mapping[str, NystromFeatures] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Run, catalog: Catalog, model: Model) -> StudyEmbeddings:
        """Embed whichever bags are not embedded yet, and check that all can be read."""
        require_unchanged(run, catalog)
        catalog_rows = embeddable(catalog, model.space.encoder)

        def stored() -> list[Block]:
            index = embed_in_space(run, catalog, model.space, catalog_rows)
            blocks = index.blocks(catalog.bag_keys[catalog_rows])
            for block in blocks:
                block.read(run.store)
            return blocks

        if not len(catalog_rows):
            raise InputError("The study has no bags. Add some with `distreg add`.")
        return cls(
            run.store, model.space.geometry, catalog.ids[catalog_rows], with_recovery(run, stored)
        )

    def with_nystrom_features(self, run: Run) -> StudyEmbeddings:
        """Return these embeddings with Nyström features for the views that have no vectors."""
        first = self.blocks[0].read(self.store)
        lacking = [name for name in self.geometry.weights if not isinstance(first[name], Vectors)]
        step = -(-len(self.ids) // _NYSTROM_BAGS)
        if lacking and step > 1:
            run.warn(
                "Some views have no Euclidean vectors, so they are projected on at most "
                f"{_NYSTROM_BAGS:,} bags. For exact distances use Study.gram()."
            )
        features = {}
        for view_name in lacking:
            parts = [block.piece_rows[view_name].read(self.store)[::step] for block in self.blocks]
            basis = self.geometry.place(view_name, type(parts[0]).concatenate(parts))
            features[view_name] = NystromFeatures.of(basis)
        return replace(self, features=features)

    @property
    def sizes(self) -> list[int]:
        """The number of bags in each block."""
        return [len(block) for block in self.blocks]

    def vectors(self, block: int, _: int = 0) -> Array:
        """Return the (bags, D) vectors of a block. The second index of a chunk is always 0."""
        views = self.blocks[block].read(self.store)
        views |= {
            view_name: nystrom.coordinates(self.geometry.place(view_name, views[view_name]))
            for view_name, nystrom in self.features.items()
        }
        return as_vectors(views, self.geometry.weights)

    def tables(self, bag: str) -> Iterator[Table]:
        """Yield each block as a table, with its ids under the name `bag`."""
        for index, ids in enumerate(np.split(self.ids, np.cumsum(self.sizes)[:-1])):
            yield as_table(bag, ids, self.vectors(index))

    def tile(self, kernel: Kernel | None, row: int, column: int) -> Array:
        """Return a float64 tile of the kernel matrix, or of squared distances if there is none."""
        rows, columns = (self.geometry.join(self.blocks[b].read(self.store)) for b in (row, column))
        tile = rows.squared_distances(rows if row == column else columns, np.float64)
        return kernel.apply(tile, rows.squared_norms(), columns.squared_norms()) if kernel else tile
