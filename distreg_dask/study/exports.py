"""The methods of `Study` for taking a model or its embeddings elsewhere."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING

from distreg_dask.artifacts import catalogs
from distreg_dask.output import PathOrUrl, atomic_write, is_parquet, write_tables
from distreg_dask.pipeline.embed.export import StudyEmbeddings
from distreg_dask.pipeline.embed.lazy_array import LazyArray
from distreg_dask.pipeline.outputs import refuse_added_file
from distreg_dask.pipeline.predict import model_file
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.study.base import StudyBase, load_model

if TYPE_CHECKING:
    pass


class ExportMethods(StudyBase):
    """The part of `Study` for taking a model or its embeddings elsewhere."""

    def export(
        self, output: PathOrUrl, *, model: int | None = None, embeddings: bool = False
    ) -> int:
        """Write a model, or the bags' embeddings, as one file.

        Parameters
        ----------
        output : str or path
            The file to write, such as ``model.zip``.
        model : int, optional
            The number of the model to use. By default the one in service.
        embeddings : bool, default False
            Write every bag's vector as a ``.csv`` or ``.parquet`` table, instead of the model.

        Returns
        -------
        int
            The number of the model.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> _ = study.fit("sliced")
        >>> study.export("model.zip")
        1
        """
        with self._workspace.open_for_reading() as run:
            loaded = load_model(run, model)
            catalog = catalogs.load(run.store)
            if embeddings:
                is_parquet(output)  # Refuse an unknown extension before any work is done.
                refuse_added_file(catalog, os.fspath(output))
                write_tables(
                    StudyEmbeddings.of(run, catalog, loaded)
                    .with_nystrom_features(run)
                    .tables(loaded.schema.bag),
                    output,
                )
                return loaded.number

            def write() -> None:
                with atomic_write(output) as file:
                    model_file.write(run, loaded, catalog, file)

            with_recovery(run, write)
            return loaded.number

    def embeddings(self, model: int | None = None) -> LazyArray:
        """Return a vector for each bag, such that their Euclidean distances are a model's.

        Parameters
        ----------
        model : int, optional
            The number of the model to use. By default the one in service.

        Returns
        -------
        LazyArray
            The bags' ``ids``, and their vectors as an (n, D) Dask ``array``.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> _ = study.fit("sliced", n_directions=4, n_quantiles=8)
        >>> study.embeddings().compute().shape
        (20, 32)
        """
        from distreg_dask.runtime.dask_executor import lazy_array

        with self._workspace.open_for_reading() as run:
            stored = StudyEmbeddings.of(
                run, catalogs.load(run.store), load_model(run, model)
            ).with_nystrom_features(run)
        chunks = [stored.sizes, stored.vectors(0).shape[1:]]
        return LazyArray(stored.ids.astype(object), lazy_array(chunks, "float64", stored.vectors))

    def gram(self, model: int | None = None, *, distances: bool = False) -> LazyArray:
        """Return a model's kernel between every pair of bags.

        Parameters
        ----------
        model : int, optional
            The number of the model to use. By default the one in service.
        distances : bool, default False
            Return the squared distances between the embedded bags instead.

        Returns
        -------
        LazyArray
            The bags' ``ids``, and the matrix as an (n, n) Dask ``array``.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> _ = study.fit("sliced")
        >>> study.gram().shape
        (20, 20)
        """
        from distreg_dask.runtime.dask_executor import lazy_array

        with self._workspace.open_for_reading() as run:
            loaded = load_model(run, model)
            stored = StudyEmbeddings.of(run, catalogs.load(run.store), loaded)
        tile = partial(stored.tile, None if distances else loaded.kernel)
        return LazyArray(stored.ids.astype(object), lazy_array([stored.sizes] * 2, "float64", tile))
