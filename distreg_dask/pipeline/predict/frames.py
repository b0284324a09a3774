"""Predictions as a data frame and a file, from a study's model or from a model file."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.errors import InputError
from distreg_dask.output import PathOrUrl, is_parquet, write_tables
from distreg_dask.pipeline.predict import model_file
from distreg_dask.pipeline.predict.predictor import Predictor
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import ReadOptions, expand
from distreg_dask.readers.filesystems import filesystem_of
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_dask.runtime.monitor import Monitor

if TYPE_CHECKING:
    import pandas as pd


def predictions(
    predictor: Predictor,
    files: Sequence[Any],
    unlabelled: bool = False,
    interval: float | None = None,
    by: str | None = None,
    output: PathOrUrl | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Predict the bags in `files` or, with none, the study's own. See `Study.predict`."""
    import pandas as pd

    sources, reading, catalog = expand(list(files)), ReadOptions.of(**options), predictor.catalog
    if sources and unlabelled:
        raise InputError("--unlabelled picks among the study's own bags. Give it no files.")
    if output is not None:
        is_parquet(output)
        if {os.fspath(output), os.path.abspath(output)} & {source.name for source in sources}:
            raise InputError(
                f"{output} is one of the files to predict. Give the output another name."
            )
    # These files may have other names for the bag and weight columns than the training files had.
    model = predictor.model
    names = {key: name for key in ("bag", "weight") if sources and (name := getattr(reading, key))}
    predictor = replace(predictor, model=replace(model, schema=replace(model.schema, **names)))
    predictor.check(interval, by)
    if sources:
        rows = predictor.score_files(sources, reading, by)
    else:
        rows = predictor.score_stored(np.flatnonzero(~(catalog.labelled & unlabelled)), by)
    table = predictor.table(rows, interval, by)
    if output is not None:
        write_tables([table], output)
    return pd.DataFrame(table.with_objects())


def predict_with_file(
    path: PathOrUrl, files: Sequence[Any], monitor: Monitor, **asked: Any
) -> pd.DataFrame:
    """Do as `predictions` does with the model in a file, in this process."""
    with open_model_file(path) as file:
        store, model = model_file.read(file, path)
    return predictions(
        Predictor(Run(store, ThreadExecutor(), monitor), model, Catalog()), files, **asked
    )


def is_model_file(location: PathOrUrl) -> bool:
    """Return whether a path or URL is a file, and so not a study."""
    filesystem, path = filesystem_of(os.fspath(location))
    return bool(filesystem.isfile(path))


@contextmanager
def open_model_file(path: PathOrUrl) -> Iterator[IO[bytes]]:
    """Open a model file at a path or URL."""
    if not is_model_file(path):
        raise InputError(
            f"There is no model file at {path}. Check the path, or write one with `distreg export`."
        )
    filesystem, inside = filesystem_of(os.fspath(path))
    with filesystem.open(inside, "rb") as file:
        yield file
