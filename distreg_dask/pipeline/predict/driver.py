"""A whole prediction, with a study's model or with a model file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from distreg_dask.artifacts import catalogs, models
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.errors import InputError, without_secrets
from distreg_dask.output import PathOrUrl
from distreg_dask.pipeline.predict import model_file
from distreg_dask.pipeline.predict.predictor import Predictor
from distreg_dask.pipeline.predict.request import PredictRequest
from distreg_dask.pipeline.predict.results import Predictions
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import Source
from distreg_dask.runtime.executor import Executor, ThreadExecutor, holds_everywhere
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.runtime.provider import ExecutorProvider
from distreg_dask.settings import ComputeSettings


def study_predictor(
    run: Run, executor_for: Callable[[int, int], Executor], number: int | None, needs_bags: bool
) -> Predictor:
    """Load the model of some `number` or the one in service, and the catalog if `needs_bags`."""
    model = with_recovery(run, partial(models.load, run.store, number))
    return Predictor(
        run, model, catalogs.load(run.store) if needs_bags else Catalog(), executor_for
    )


def predict_with_study(
    run: Run,
    executor_for: Callable[[int, int], Executor],
    number: int | None,
    request: PredictRequest,
) -> Predictions:
    """Predict with one of a study's models."""
    predictor = study_predictor(run, executor_for, number, bool(request.by or not request.sources))
    if request.sources:
        return predictor.of_files(request)
    return predictor.of_stored(predictor.own_bags(request.unlabelled), request)


def predict_with_file(
    path: PathOrUrl,
    files: Sequence[Any],
    monitor: Monitor,
    computing: Mapping[str, Any] = {},
    model: int | None = None,
    **asked: Any,
) -> Predictions:
    """Predict with the model in a file, which each worker reads for itself.

    `computing` has the keys of ``[compute]``, and `asked` the arguments of `PredictRequest.of`.
    """
    if model is not None or asked.get("unlabelled") or not files:
        raise InputError(
            "A model file holds one model and no bags to predict. Give it files, and neither "
            "--unlabelled nor --model."
        )
    compute, request = ComputeSettings.of("compute", computing), PredictRequest.of(files, **asked)
    with file_predictor(path, monitor, compute) as predictor:
        return predictor.of_files(request)


@contextmanager
def file_predictor(
    path: PathOrUrl, monitor: Monitor, compute: ComputeSettings
) -> Iterator[Predictor]:
    """Yield the predictor of a model file, which starts any cluster when it meets large input."""
    store, loaded = model_file.load_shared(path)
    with ExitStack() as resources:
        executors = resources.enter_context(ExecutorProvider(compute, monitor=monitor))

        def executor_for_input(sources: Sequence[Source]) -> Executor | None:
            if not executors.reads_on_cluster(sources, run.note):
                return None
            executor = executors.get(large=True)
            resources.callback(executor.run_in_each_process, model_file.release_shared)
            if holds_everywhere(executor, store.probe()):
                return executor
            run.note(
                f"A worker cannot read the same {without_secrets(store.path)}, so this process "
                "does the work. Put the model file on a shared disk, or at a URL."
            )
            return None

        run = Run(store, ThreadExecutor(compute.memory), monitor)
        run.executor_for_input = executor_for_input
        yield Predictor(run, loaded, Catalog())
