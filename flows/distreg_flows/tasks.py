"""Prefect tasks for flows of your own: `add`, `embed`, `fit` and `predict`.

Each takes the location of a study, and returns a small dataclass whose fields are the JSON keys of
the command of the same name. Data stays in the study and in files. A task can be repeated at any
time, and then does only what is missing, so Prefect caches and persists nothing. It is retried
after an I/O fault, but not after bad input. Change any of that with ``with_options``.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Unpack

from prefect import task
from prefect.runtime import deployment

from distreg_dask.core.embeddings import Embedding
from distreg_dask.keywords import EmbedKeywords, FitKeywords, ReadKeywords
from distreg_dask.output import PathOrUrl
from distreg_dask.pipeline.embed.update import EmbedResult
from distreg_dask.pipeline.fit.driver import FitResult
from distreg_dask.pipeline.ingest.add_remove import AddResult
from distreg_dask.pipeline.predict.driver import predict_with_file
from distreg_dask.pipeline.predict.model_file import is_model_file
from distreg_dask.pipeline.predict.results import PredictResult
from distreg_dask.settings import Settings
from distreg_dask.study import Study
from distreg_flows.environment import require_absolute
from distreg_flows.monitor import TASK_OPTIONS, PrefectMonitor, redact_errors

__all__ = [
    "AddResult",
    "EmbedResult",
    "FitResult",
    "PredictResult",
    "add",
    "embed",
    "fit",
    "predict",
]


@task(name="distreg-add", **TASK_OPTIONS)
def add(
    study: PathOrUrl,
    *files: Any,
    replace: bool = False,
    append: bool = False,
    link: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: int | str | None = None,
    dashboard: bool = False,
    **options: Unpack[ReadKeywords],
) -> AddResult:
    """Add points, labels or both to a study, which is created if need be.

    Parameters
    ----------
    study : str or path
        The study's folder or URL. In a deployment, a path must be absolute.
    *files, replace, append, link, **options
        As for `distreg_dask.Study.add`.
    workers, scheduler, memory : optional
        Where the work is done, as for `distreg_dask.Study`.
    dashboard : bool, default False
        Publish a link to Dask's dashboard, as the artifact ``distreg-dashboard``.

    Returns
    -------
    AddResult
        How many bags were ``added``, ``replaced`` and so on, and the data's ``version``.

    Examples
    --------
    >>> from pathlib import Path
    >>> from distreg_flows.tasks import add
    >>> _ = Path("bags.csv").write_text("bag,x,y\\na,0.5,1\\na,1.5,1\\nb,2.0,3\\n")
    >>> add("study", "bags.csv", target="y").added
    2
    """
    where = _where(workers, scheduler, memory, dashboard)
    with _reporting(study) as monitor, Study(study, **where, progress=monitor) as opened:
        return opened.add(*files, replace=replace, append=append, link=link, **options)


@task(name="distreg-embed", **TASK_OPTIONS)
def embed(
    study: PathOrUrl,
    embedding: str | Embedding | Settings | None = None,
    *,
    output: PathOrUrl | None = None,
    like: int | None = None,
    retune: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: int | str | None = None,
    dashboard: bool = False,
    **settings: Unpack[EmbedKeywords],
) -> EmbedResult:
    """Embed a study's new bags, with no labels and no model, and write all the vectors.

    Parameters
    ----------
    study, workers, scheduler, memory, dashboard
        As for `add`.
    embedding, output, like, retune, **settings
        As for `distreg_dask.Study.embed`.

    Returns
    -------
    EmbedResult
        The ``encoder``, the ``output``, and how many bags were ``computed``.

    Examples
    --------
    >>> from distreg_dask import Study
    >>> from distreg_flows.tasks import embed
    >>> _ = Study("study").simulate("modes", bags=20, points=20)
    >>> embed("study", "sliced", output="vectors.zarr").computed
    {'bags_embedded': 20}
    """
    named = [] if embedding is None else [embedding]
    where = _where(workers, scheduler, memory, dashboard)
    with _reporting(study, output) as monitor, Study(study, **where, progress=monitor) as opened:
        return opened.embed(*named, output=output, like=like, retune=retune, **settings)


@task(name="distreg-fit", **TASK_OPTIONS)
def fit(
    study: PathOrUrl,
    embedding: str | Embedding | Settings | None = None,
    *,
    like: int | None = None,
    retune: bool | str = False,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: int | str | None = None,
    dashboard: bool = False,
    **settings: Unpack[FitKeywords],
) -> FitResult:
    """Fit a model to a study's labelled bags, and put it in service.

    Parameters
    ----------
    study, workers, scheduler, memory, dashboard
        As for `add`.
    embedding, like, retune, **settings
        As for `distreg_dask.Study.fit`.

    Returns
    -------
    FitResult
        The number of the ``model``, its resolved ``settings`` and its ``held_out`` scores.

    Examples
    --------
    >>> from distreg_dask import Study
    >>> from distreg_flows.tasks import fit
    >>> _ = Study("study").simulate("modes", bags=20, points=20)
    >>> fit("study", "sliced", kernel="laplace").model
    1
    """
    named = [] if embedding is None else [embedding]
    where = _where(workers, scheduler, memory, dashboard)
    with _reporting(study) as monitor, Study(study, **where, progress=monitor) as opened:
        return opened.fit(*named, like=like, retune=retune, **settings)


@task(name="distreg-predict", **TASK_OPTIONS)
def predict(
    study: PathOrUrl,
    *files: Any,
    output: PathOrUrl,
    unlabelled: bool = False,
    model: int | None = None,
    interval: float | None = None,
    by: str | Sequence[str] | None = None,
    additive: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: int | str | None = None,
    dashboard: bool = False,
    **options: Unpack[ReadKeywords],
) -> PredictResult:
    """Write the predictions for the bags in some files or, with no files, for the study's own.

    Parameters
    ----------
    study : str or path
        A study, or a model file.
    *files, output, unlabelled, model, interval, by, additive, **options
        As for `distreg_dask.Study.write_predictions`.
    workers, scheduler, memory, dashboard
        As for `add`.

    Returns
    -------
    PredictResult
        The ``output``, the ``model``, and how many predictions there are and how many are flagged.

    Examples
    --------
    >>> from distreg_dask import Study
    >>> from distreg_flows.tasks import predict
    >>> _ = Study("study").simulate("modes", bags=20, points=20)
    >>> _ = Study("study").fit("sliced")
    >>> predict("study", output="predictions/").n_predictions
    20
    """
    asked: dict[str, Any] = {"output": output, "unlabelled": unlabelled, "model": model}
    asked |= {"interval": interval, "by": by, "additive": additive, **options}
    where = _where(workers, scheduler, memory, dashboard)
    with _reporting(study, output) as monitor:
        if is_model_file(study):
            return predict_with_file(study, files, monitor, where, keep_table=False, **asked).result
        with Study(study, **where, progress=monitor) as opened:
            return opened.write_predictions(*files, **asked)


def _where(
    workers: int | None, scheduler: str | None, memory: int | str | None, dashboard: bool
) -> dict[str, Any]:
    return {"workers": workers, "scheduler": scheduler, "memory": memory, "dashboard": dashboard}


@contextmanager
def _reporting(study: PathOrUrl, output: PathOrUrl | None = None) -> Iterator[PrefectMonitor]:
    """Check a task's paths, yield a monitor for its log, and keep credentials out of any error."""
    for parameter, place in {"study": study, "output": output}.items():
        if deployment.id and place is not None and "://" not in os.fspath(place):
            require_absolute(parameter, os.fspath(place))
    with redact_errors():
        yield PrefectMonitor(in_task=True)
