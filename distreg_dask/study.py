"""A study: a folder or URL that holds bags, checkpoints and models."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from distreg_dask.artifacts import catalogs, models
from distreg_dask.artifacts.keys import FOLDERS
from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError
from distreg_dask.output import PathOrUrl, is_parquet, replacing, write_tables
from distreg_dask.pipeline.embed.export import StudyEmbeddings
from distreg_dask.pipeline.fit.driver import FitResult, fit
from distreg_dask.pipeline.fit.dry_run import Forecast, forecast
from distreg_dask.pipeline.ingest import add_remove
from distreg_dask.pipeline.ingest.add_remove import AddResult
from distreg_dask.pipeline.ingest.change_plan import Mode
from distreg_dask.pipeline.ingest.simulate import Simulation, into_study
from distreg_dask.pipeline.predict import model_file
from distreg_dask.pipeline.predict.frames import predictions
from distreg_dask.pipeline.predict.predictor import Predictor
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import ReadOptions, expand
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.settings import ComputeSettings, Settings
from distreg_dask.upkeep.status import Status, status
from distreg_dask.workspace import Workspace, is_large

if TYPE_CHECKING:
    import pandas as pd

    from distreg_dask.analysis.advise import Advice
    from distreg_dask.analysis.evaluate import Evaluation
    from distreg_dask.config import Config
    from distreg_dask.refresh import Refresh
    from distreg_dask.upkeep import Collection, Verification


@dataclass(frozen=True, eq=False)
class LazyArray:
    """A Dask `array` whose rows are the bags with these `ids`. ``numpy.asarray`` computes it."""

    ids: Array
    array: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return tuple(self.array.shape)

    def compute(self) -> Array:
        """The whole array, in memory."""
        return np.asarray(self.array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.array, dtype)

    def __getitem__(self, index: Any) -> Any:
        return self.array[index]


class Study:
    """Bags on disk, and the models fitted to them. The first `add` creates it.

    Every method can be interrupted and called again, and then does only what is missing. Use a
    ``with`` block, or call `close`, to stop a cluster that the study started.

    Parameters
    ----------
    location : a path, or a URL such as ``s3://bucket/study``
    workers : the processes of a local Dask cluster; 0 works in this process. By default, small
        jobs run in this process and large ones start a cluster
    scheduler, client : the address, or a `distributed.Client`, of a cluster that is running
    memory : per worker, in bytes or as ``"4GB"``
    progress : whether to draw progress bars on stderr, or a `Monitor` of one's own
    """

    def __init__(
        self,
        location: PathOrUrl,
        workers: int | None = None,
        *,
        scheduler: str | None = None,
        client: Any = None,
        memory: int | str | None = None,
        progress: bool | Monitor = False,
    ) -> None:
        compute = ComputeSettings.of(
            "compute", {"workers": workers, "scheduler": scheduler, "memory": memory}
        )
        if progress is True:
            from distreg_dask.runtime.progress import ConsoleMonitor

            progress = ConsoleMonitor()
        self._workspace = Workspace(location, compute, client, progress or Monitor())

    @classmethod
    def from_config(
        cls, config: Config, location: PathOrUrl | None = None, *, progress: bool | Monitor = False
    ) -> Self:
        """Open a study that does its work where a config's ``[compute]`` section says."""
        compute = config.settings.compute
        return cls(
            config.study if location is None else location,
            compute.workers,
            scheduler=compute.scheduler,
            memory=compute.memory,
            progress=progress,
        )

    @property
    def location(self) -> str:
        """The absolute path, or the URL."""
        return self._workspace.store.files.root

    def add(
        self,
        *files: Any,
        replace: bool = False,
        append: bool = False,
        dry_run: bool = False,
        **options: Any,
    ) -> AddResult:
        """Take in points, labels or both. Adding the same rows again changes nothing.

        Parameters
        ----------
        files : paths, patterns, URLs, data frames or `Bags`
        replace : let a bag's rows take the place of those that the study has
        append : let them join those
        dry_run : check and count, but write nothing
        options : the fields of `ReadOptions`, such as ``bag``, ``target`` and ``targets``
        """
        if replace and append:
            raise InputError("Give --replace or --append, not both.")
        reading = ReadOptions.of(**options)
        sources = expand(_flat(files))
        if not sources and reading.targets is None:
            raise InputError("There is nothing to add. Give files of points, or --targets.")
        mode: Mode = "replace" if replace else "append" if append else "add"
        with self._workspace.ingesting(dry_run) as (run, prepare):
            return run.stage(
                "add", partial(add_remove.add, run, sources, reading, mode, dry_run, prepare)
            )

    def remove(self, *ids: str | Iterable[str]) -> AddResult:
        """Remove bags by id. Models that were fitted on them go on working."""
        self._workspace.require()
        with self._workspace.ingesting() as (run, _):
            return add_remove.remove(run, [str(name) for name in _flat(ids)])

    def simulate(
        self, name: Any, bags: int, points: int, dim: int = 2, max_modes: int = 2, seed: int = 0
    ) -> AddResult:
        """Fill a new study with the ``"modes"`` or ``"entropy"`` simulation."""
        simulation = Simulation(name, bags, points, dim, max_modes, seed)
        self._workspace.create()
        with self._workspace.writing(is_large(0, bags * points * dim)) as run:
            return into_study(run, simulation)

    def fit(self, embedding: Any = "auto", *, retune: bool = False, **settings: Any) -> FitResult:
        """Fit a model to the labelled bags.

        Parameters
        ----------
        embedding : ``"auto"``, a name or an `Embedding`; or `Settings`, which say everything
        retune : make again the choices that earlier fits froze
        settings : keys of a config file, such as ``kernel``, ``ridge`` and ``gram``
        """
        given = _settings(embedding, settings)
        with self._workspace.writing(large=None) as run:
            return fit(run, given, retune)

    def plan(self, embedding: Any = "auto", *, retune: bool = False, **settings: Any) -> Forecast:
        """The memory, disk and rough time of each stage of that `fit`, which is not run."""
        given = _settings(embedding, settings)
        with self._workspace.reading(large=None) as run:
            return forecast(run, given, retune)

    def predict(
        self,
        *files: Any,
        unlabelled: bool = False,
        model: int | None = None,
        interval: float | None = None,
        by: str | None = None,
        output: PathOrUrl | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Predict the bags in some files or, with none, the study's own.

        Parameters
        ----------
        unlabelled : of the study's own bags, only those that have no target
        model : a model's number; by default the pinned one, or else the newest
        interval : the level of conformal intervals, such as 0.9
        by : a column of the points; each of its values makes a subgroup of each bag
        output : a ``.csv`` or ``.parquet`` file to write too
        options : the fields of `ReadOptions`
        """
        sources = _flat(files)
        with self._workspace.reading(large=False if sources else None) as run:
            chosen, catalog = _load(run, model), catalogs.load(run.store)
            predictor = Predictor(run, chosen, catalog, self._workspace.executor_for)
            return predictions(predictor, sources, unlabelled, interval, by, output, **options)

    def evaluate(
        self,
        embedding: Any = "auto",
        *,
        folds: int = 5,
        group: str | None = None,
        split: str | None = None,
        seed: int = 0,
        importance: bool = False,
        output: PathOrUrl | None = None,
        **settings: Any,
    ) -> Evaluation:
        """Cross-validate the whole of `fit`, choices included, beside simple baselines.

        Parameters
        ----------
        embedding, settings : as for `fit`
        group : a bag-level column; bags that share a value share a fold
        split : a bag-level column that gives the folds, or marks bags as ``train`` and ``test``
        importance : also measure how much the model relies on each column and view
        output : a ``.csv`` or ``.parquet`` file for the out-of-fold predictions
        """
        from distreg_dask.analysis.evaluate import evaluate

        given = _settings(embedding, settings)
        with self._workspace.writing(large=None) as run:
            return evaluate(run, given, folds, group, split, seed, importance, output)

    def advise(self, embedding: Any = "auto", **settings: Any) -> Advice:
        """Measure whether more bags or more points would help. The arguments are `fit`'s."""
        from distreg_dask.analysis.advise import advise

        given = _settings(embedding, settings)
        with self._workspace.writing(large=None) as run:
            return advise(run, given)

    def report(self, output: PathOrUrl, model: int | None = None) -> None:
        """Write one self-contained HTML page about the study and a model."""
        from distreg_dask.report import write_report

        with self._workspace.writing(large=None) as run:
            write_report(run, _load(run, model), output)

    def refresh(self, config: Config | PathOrUrl) -> Refresh:
        """Do what ``distreg run`` does, without Prefect: take in files, check, fit and predict."""
        from distreg_dask.config import Config
        from distreg_dask.refresh import refresh

        loaded = config if isinstance(config, Config) else Config.load(config)
        return refresh(self._workspace, loaded)

    def verify(self) -> Verification:
        """Read every stored byte, and say what is damaged and how to mend it."""
        from distreg_dask.upkeep import verify

        return verify(self._workspace)

    def gc(self, keep: int = 3, *, dry_run: bool = False) -> Collection:
        """Compact the study, and free what a pinned model and the `keep` newest do not need."""
        from distreg_dask.upkeep import collect

        return collect(self._workspace, keep, dry_run)

    def pin(self, model: int | None) -> None:
        """Keep a model in service whatever is fitted later. None unpins."""
        from distreg_dask.upkeep import pin

        pin(self._workspace, model)

    def status(self) -> Status:
        """The study's bags, versions, models and disk use."""
        with self._workspace.looking():
            return status(self._workspace.store, FOLDERS)

    def export(
        self, output: PathOrUrl, *, model: int | None = None, embeddings: bool = False
    ) -> int:
        """Write a model as one file, and return its number.

        With `embeddings`, write every bag's vector instead, as a ``.csv`` or ``.parquet`` table.
        """
        with self._workspace.reading() as run:
            chosen = _load(run, model)
            catalog = catalogs.load(run.store)
            if embeddings:
                is_parquet(output)
                write_tables(
                    StudyEmbeddings.of(run, catalog, chosen).charted(run).tables(chosen.schema.bag),
                    output,
                )
                return chosen.number

            def write() -> None:
                with replacing(output) as file:
                    model_file.write(run, chosen, catalog, file)

            with_recovery(run, write)
            return chosen.number

    def embeddings(self, model: int | None = None) -> LazyArray:
        """The (n, D) vectors of all the bags, whose Euclidean distances are a model's."""
        from distreg_dask.runtime.dask_executor import lazy_array

        with self._workspace.reading() as run:
            stored = StudyEmbeddings.of(run, catalogs.load(run.store), _load(run, model)).charted(
                run
            )
        chunks = [stored.sizes, stored.vectors(0).shape[1:]]
        return LazyArray(stored.ids, lazy_array(chunks, "float64", stored.vectors))

    def gram(self, model: int | None = None, *, distances: bool = False) -> LazyArray:
        """The (n, n) kernel matrix of all the bags under a model, or their squared `distances`."""
        from distreg_dask.runtime.dask_executor import lazy_array

        with self._workspace.reading() as run:
            chosen = _load(run, model)
            stored = StudyEmbeddings.of(run, catalogs.load(run.store), chosen)
        tile = partial(stored.tile, None if distances else chosen.kernel)
        return LazyArray(stored.ids, lazy_array([stored.sizes] * 2, "float64", tile))

    def close(self) -> None:
        """Stop any cluster that the study started. The study can still be used."""
        self._workspace.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Study({self.location!r})"


def _load(run: Run, number: int | None) -> models.Model:
    return with_recovery(run, partial(models.load, run.store, number))


def _flat(items: Iterable[Any]) -> list[Any]:
    """Arguments that may be given one by one, or as a list."""
    lists = (
        item if isinstance(item, list | tuple | set | np.ndarray) else [item] for item in items
    )
    return [entry for entries in lists for entry in entries if entry is not None]


def _settings(embedding: Any, keywords: dict[str, Any]) -> Settings:
    if isinstance(embedding, Settings) and not keywords:
        return embedding
    for key in keywords.keys() & {"workers", "scheduler", "memory"}:
        raise InputError(f"{key} belongs to the study, not to one fit: give it to Study(...).")
    return Settings.from_keywords(embedding, **keywords)
