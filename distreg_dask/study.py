"""`Study`: the Python counterpart of the commands, for bags and models kept in a folder or URL."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from distreg_dask.artifacts import catalogs, history, models
from distreg_dask.artifacts.history import History
from distreg_dask.artifacts.keys import FOLDERS
from distreg_dask.core.embeddings import Embedding
from distreg_dask.errors import InputError
from distreg_dask.keywords import (
    EmbedKeywords,
    FitKeywords,
    ReadKeywords,
    flatten,
    lists_embedding_settings,
    lists_read_options,
    lists_settings,
)
from distreg_dask.output import PathOrUrl, atomic_write, is_parquet, write_tables
from distreg_dask.pipeline.embed.export import StudyEmbeddings
from distreg_dask.pipeline.embed.lazy_array import LazyArray
from distreg_dask.pipeline.embed.update import EmbedResult, forget_encoder, update_embeddings
from distreg_dask.pipeline.explain.driver import ExplainResult, explain_as_frame, explain_request
from distreg_dask.pipeline.explain.populations import Population
from distreg_dask.pipeline.fit.driver import FitResult, fit
from distreg_dask.pipeline.fit.dry_run import Forecast, forecast
from distreg_dask.pipeline.fit.inputs import settings_of
from distreg_dask.pipeline.ingest import add_remove
from distreg_dask.pipeline.ingest.add_remove import AddResult
from distreg_dask.pipeline.ingest.change_plan import Mode
from distreg_dask.pipeline.ingest.simulate import Simulation, into_study
from distreg_dask.pipeline.outputs import refuse_added_file
from distreg_dask.pipeline.predict import model_file
from distreg_dask.pipeline.predict.driver import predict_with_study, study_predictor
from distreg_dask.pipeline.predict.request import PredictRequest
from distreg_dask.pipeline.predict.resident import ResidentModel
from distreg_dask.pipeline.predict.results import Predictions, PredictResult
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import ReadOptions, expand
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.settings import ComputeSettings, Settings, sections_of
from distreg_dask.upkeep.listing import list_bags
from distreg_dask.upkeep.status import Status, status
from distreg_dask.workspace import Workspace

if TYPE_CHECKING:
    import pandas as pd

    from distreg_dask.analysis.advise import Advice
    from distreg_dask.analysis.evaluate import Evaluation
    from distreg_dask.config import Config
    from distreg_dask.refresh import Decision, Refresh
    from distreg_dask.upkeep import Collection, Verification


class _Default(str):
    """A default that can be told from the same text when a caller gives it."""


_AUTO = _Default("auto")


class Study:
    """Bags on disk or in an object store, and the models fitted to them.

    The first `add` creates the study. Every method can be interrupted and called again, and then
    does only the work that is missing. Use a ``with`` block, or call `close`, to stop a cluster
    that the study started.

    Parameters
    ----------
    location : str or path
        A folder, or a URL such as ``s3://bucket/study``.
    workers : int, optional
        The number of processes of a local Dask cluster; 0 works in this process. By default, small
        jobs run in this process and large ones start a cluster.
    scheduler : str, optional
        The address of a running Dask scheduler, to use instead of a local cluster.
    client : distributed.Client, optional
        A client of a running cluster, to use instead. The study leaves it open.
    memory : int or str, optional
        The memory budget of each worker, in bytes or as text such as ``"4GB"``.
    dashboard : bool, default False
        Work on a cluster, and pass a link to its dashboard to `progress`, which is then True
        unless it is a `Monitor`. A local cluster serves the dashboard on loopback.
    progress : bool or Monitor, default False
        True draws progress bars on stderr. A `Monitor` receives the progress instead.

    Examples
    --------
    >>> from distreg_dask import Study
    >>> with Study("study") as study:
    ...     _ = study.simulate("modes", bags=20, points=20)
    ...     _ = study.fit("sliced")
    ...     predictions = study.predict()
    >>> len(predictions)
    20
    """

    def __init__(
        self,
        location: PathOrUrl,
        workers: int | None = None,
        *,
        scheduler: str | None = None,
        client: Any = None,
        memory: int | str | None = None,
        dashboard: bool = False,
        progress: bool | Monitor = False,
    ) -> None:
        where = {"workers": workers, "scheduler": scheduler, "memory": memory}
        compute = ComputeSettings.of("compute", {**where, "dashboard": dashboard})
        if progress is True or (dashboard and not progress):
            from distreg_dask.runtime.progress import ConsoleMonitor

            progress = ConsoleMonitor()
        self._workspace = Workspace(location, compute, client, progress or Monitor())
        self._resident = ResidentModel(self._workspace.store, self._workspace.open_in_process)

    @classmethod
    def from_config(
        cls, config: Config, location: PathOrUrl | None = None, *, progress: bool | Monitor = False
    ) -> Self:
        """Open a study that does its work where a config's ``[compute]`` section says.

        Parameters
        ----------
        config : Config
            A loaded config file.
        location : str or path, optional
            The study's folder or URL. By default, the config's ``data.study``.
        progress : bool or Monitor, default False
            As for `Study`.

        Returns
        -------
        Study

        Examples
        --------
        >>> from distreg_dask.config import Config
        >>> config = Config.load(None, {"data": {"study": "cells"}, "compute": {"workers": 0}})
        >>> Study.from_config(config).location.endswith("cells")
        True
        """
        compute = config.settings.compute
        return cls(
            config.study if location is None else location,
            compute.workers,
            scheduler=compute.scheduler,
            memory=compute.memory,
            dashboard=compute.dashboard,
            progress=progress,
        )

    @property
    def location(self) -> str:
        """The study's absolute path, or its URL."""
        return self._workspace.store.files.root

    @lists_read_options
    def add(
        self,
        *files: Any,
        replace: bool = False,
        append: bool = False,
        link: bool = False,
        dry_run: bool = False,
        **options: Unpack[ReadKeywords],
    ) -> AddResult:
        """Add points, labels or both. Adding the same rows again changes nothing.

        If the study has a cluster, its workers read the files. Data in memory is read here.

        Parameters
        ----------
        *files : str, path, data frame, AnnData or Bags
            Files, folders, glob patterns or URLs, or data in memory. A table has a row per point.
        replace : bool, default False
            If the study already has a bag, replace its points with these.
        append : bool, default False
            If the study already has a bag, add these points to it.
        link : bool, default False
            Use Zarr stores where they lie, and copy no points. Adding one again reads only its
            new and changed chunks.
        dry_run : bool, default False
            Check the input and count the changes, but write nothing.
        **options
            How to read the input; `distreg_dask.readers.ReadOptions` describes each option. The
            usual ones are ``bag``, the column of the bags' ids, ``target``, the column to predict,
            and ``targets``, a separate table of labels with a row per bag.

        Returns
        -------
        AddResult
            How many bags were ``added``, ``replaced``, ``unchanged`` and so on.

        Examples
        --------
        >>> import pandas as pd
        >>> table = pd.DataFrame({"patient": ["a", "a", "b"], "x": [0.1, 0.4, 2.0], "y": [1, 1, 3]})
        >>> Study("study").add(table, bag="patient", target="y").added
        2
        """
        if replace and append:
            raise InputError("Give --replace or --append, not both.")
        if link and append:
            raise InputError("Give --link or --append, since a linked bag lies whole in one store.")
        reading = ReadOptions.of(**options)
        sources = expand(flatten(files))
        rules = (reading.group, reading.bag_weight, reading.time, reading.min_points)
        has_rules = any(rules) or reading.close_after is not None
        if not (sources or has_rules) and reading.targets is None:
            raise InputError("There is nothing to add. Give files of points, or --targets.")
        mode: Mode = "replace" if replace else "append" if append else "add"
        with self._workspace.open_for_ingest(dry_run) as (run, prepare):
            return run.stage(
                "add", partial(add_remove.add, run, sources, reading, mode, dry_run, prepare, link)
            )

    def remove(
        self, *ids: str | Iterable[str], before: str | date | None = None, missing_ok: bool = False
    ) -> AddResult:
        """Remove bags from the study. Models that were fitted on them still predict.

        Parameters
        ----------
        *ids : str or list of str
            The ids of the bags.
        before : str, date or datetime, optional
            Remove the bags that were over by this time, such as ``"2024-03-31"``.
        missing_ok : bool, default False
            Pass over an id that the study does not have, instead of removing nothing.

        Returns
        -------
        AddResult
            How many bags were ``removed``, and the ``n_bags`` that are left.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> study.remove("0", "1").n_bags
        18
        """
        self._workspace.require_study()
        with self._workspace.open_for_ingest() as (run, _):
            return add_remove.remove(run, [str(name) for name in flatten(ids)], before, missing_ok)

    def bags(self) -> pd.DataFrame:
        """List the study's bags.

        Returns
        -------
        pandas.DataFrame
            A row for each bag: its id and any parts of that, ``n_points``, its targets, covariates,
            group, weight, time and other kept values, and whether it is ``waiting`` for its window
            to close or for more points.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> list(study.bags().columns)
        ['bag', 'n_points', 'y', 'waiting']
        """
        import pandas as pd

        with self._workspace.open_in_process() as run:
            return pd.DataFrame(list_bags(catalogs.load(run.store)))

    def simulate(
        self,
        name: Literal["modes", "entropy"],
        bags: int,
        points: int,
        dim: int = 2,
        max_modes: int = 2,
        seed: int = 0,
    ) -> AddResult:
        """Fill a new study with simulated bags, whose target is called ``y``.

        Parameters
        ----------
        name : {"modes", "entropy"}
            What the label is: the number of modes of a Gaussian mixture, or the entropy of the
            first coordinate of a rotated Gaussian.
        bags, points : int
            The number of bags, and the number of points in each.
        dim, max_modes : int, default 2
            For ``"modes"``, the points' dimension and the largest number of mixture components.
        seed : int, default 0
            The random seed of the simulation.

        Returns
        -------
        AddResult

        Examples
        --------
        >>> Study("study").simulate("modes", bags=20, points=20).n_bags
        20
        """
        simulation = Simulation(name, bags, points, dim, max_modes, seed)
        self._workspace.create()
        with self._workspace.open_for_writing((0, bags * points * dim)) as run:
            return into_study(run, simulation)

    @lists_embedding_settings
    def embed(
        self,
        embedding: str | Embedding | Settings = _AUTO,
        *,
        output: PathOrUrl | None = None,
        like: int | None = None,
        retune: bool = False,
        **settings: Unpack[EmbedKeywords],
    ) -> EmbedResult:
        """Embed the bags that are not embedded yet, with no labels and no model.

        The first call with some settings freezes their encoder, so the vectors of later calls are
        comparable. A `fit` with the same settings reuses the embeddings, and `gc` keeps them.

        Parameters
        ----------
        embedding, like, **settings
            As for `fit`, of whose settings only those of the embedding count.
        output : str or path, optional
            Where to write the vectors and ids: a ``.zarr`` store, a folder of Parquet parts such as
            ``"vectors/"``, or one ``.parquet`` or ``.csv`` file.
        retune : bool, default False
            Fit the encoder again, to today's bags. Earlier vectors are then no longer comparable.

        Returns
        -------
        EmbedResult

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> study.embed("sliced", n_directions=4, n_quantiles=8, output="vectors.zarr").views
        {'sliced': 32}
        """
        asked = self._fit_arguments(embedding, settings, like, False)[0].embedding
        location = None if output is None else os.fspath(output)
        self._workspace.require_study()
        with self._workspace.open_for_ingest() as (run, _):
            return update_embeddings(run, self._workspace.executor_for, asked, location, retune)

    @lists_embedding_settings
    def forget_embeddings(
        self, embedding: str | Embedding | Settings = _AUTO, **settings: Unpack[EmbedKeywords]
    ) -> bool:
        """Let `gc` free the encoder and the embeddings that `embed` keeps for some settings.

        Parameters
        ----------
        embedding, **settings
            As for `embed`.

        Returns
        -------
        bool
            Whether there were any.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> study.forget_embeddings("sliced")
        False
        """
        self._workspace.require_study()
        with self._workspace.open_for_ingest() as (run, _):
            return forget_encoder(run, _make_settings(embedding, settings).embedding)

    @lists_settings
    def fit(
        self,
        embedding: str | Embedding | Settings = _AUTO,
        *,
        like: int | None = None,
        retune: bool | str | timedelta = False,
        **settings: Unpack[FitKeywords],
    ) -> FitResult:
        """Fit a model to the labelled bags, reusing the work of earlier fits.

        The settings are the keys of a config file. One that is ``"auto"`` or None is chosen from
        the data, and later fits keep that choice until the data has changed materially.

        Parameters
        ----------
        embedding : str, Embedding or Settings, default "auto"
            An embedding or its name, or ``"auto"`` to choose a weighted set of them. It may also be
            a config's ``settings``, which leaves no other setting to give.
        like : int, optional
            Reuse the settings that this model was asked for. Those given here override them.
        retune : bool, str or timedelta, default False
            Choose the automatic settings again, instead of keeping those of earlier fits. A time
            such as ``"30d"`` does so only if they are that old and the data has changed since.
        standardize : bool, default True
            Z-score the numeric columns, with every bag weighing the same.
        ignore : str or list of str
            Glob patterns of the features and covariates to leave out.
        max_points : int or "auto", optional
            Embed a subsample of this size from each larger bag. By default all points are used.
        random_state : int, default 0
            The seed of the embedding and of every random sample.
        task : {"auto", "regress", "classify"}
            By default, text targets are classes and numeric ones are not.
        target : str or list of str
            The targets to fit. By default all of them.
        range : (low, high), or a dict of those by target, optional
            The limits to which predictions are clipped.
        target_transform : {"none", "log", "log1p", "sqrt", "arcsinh"}, or a dict of those by target
            Fit this function of the numeric targets. Predictions are in the targets' own units.
        class_weight : "balanced" or dict, optional
            How much each class counts, by its name. ``"balanced"`` gives all the same total weight.
        kernel : {"auto", "gaussian", "laplace", "matern32", "matern52", "cauchy", "linear"}
            The kernel between embedded bags.
        length_scale : float or "auto"
            The distance between embedded bags that the kernel counts as 1.
        ridge : float or "auto"
            The penalty λ in (K + nλI)α = Y − Ȳ.
        fit_intercept : bool, default True
            Whether Ȳ is the mean of the labels, or 0.
        effort : float, default 1
            A factor on the number of steps that the search for settings may take.
        solver : {"auto", "exact", "landmarks", "local"}
            By default the solve is exact up to 150,000 bags. A larger study gets Nyström landmarks
            or local solves, whichever predicts held-out bags better.
        landmarks : int or "auto"
            The number of landmarks. A number implies ``solver="landmarks"``.
        precision : {"auto", "float32", "float64"}
            The type of the Gram matrix's tiles.
        tolerance : float or "auto"
            The relative residual that the solver must reach.
        max_iterations : int, default 1000
            The number of iterations after which the solver fails.
        preconditioner_rank : int or "auto"
            The rank of the solver's pivoted Cholesky preconditioner.
        gram : {"auto", "memory", "disk", "recompute"}
            Where the Gram matrix is kept between the solver's passes over it.
        block_size : int or "auto"
            The number of bags along each side of a tile.
        **embedding_arguments
            Arguments of the named embedding, such as ``n_directions``. To set one that shares its
            name with a setting above, pass an instance, as in ``MeanEmbedding(kernel="laplace")``.

        Returns
        -------
        FitResult
            The number of the ``model``, its resolved ``settings`` and its ``held_out`` scores.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> result = study.fit("sliced", n_directions=8, kernel="laplace")
        >>> result.model, result.settings["kernel"]
        (1, 'laplace')
        """
        checked, at_once = self._fit_arguments(embedding, settings, like, retune)
        with self._workspace.open_for_writing("study") as run:
            return fit(run, checked, at_once)

    @lists_settings
    def plan(
        self,
        embedding: str | Embedding | Settings = _AUTO,
        *,
        like: int | None = None,
        retune: bool | str | timedelta = False,
        **settings: Unpack[FitKeywords],
    ) -> Forecast:
        """Estimate the memory, disk and time that a fit would take, without fitting.

        Parameters
        ----------
        embedding, like, retune, **settings
            As for `fit`.

        Returns
        -------
        Forecast
            Its ``stages`` give each stage's ``memory`` and ``disk`` in bytes, and ``seconds``.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> study.plan("sliced").stages["solve"]["memory"] < 10**9
        True
        """
        checked, at_once = self._fit_arguments(embedding, settings, like, retune)
        with self._workspace.open_for_reading("study") as run:
            return forecast(run, checked, at_once)

    def settings(self, model: int | None = None) -> Settings:
        """Return the settings that a model was asked for, with None where it was left to choose.

        Parameters
        ----------
        model : int, optional
            The number of the model. By default the one in service.

        Returns
        -------
        Settings
            `fit`, `plan`, `evaluate` and `advise` accept it.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> _ = study.fit("sliced", ridge=0.1)
        >>> study.settings(1).regression.ridge, study.settings(1).regression.kernel
        (0.1, None)
        """
        with self._workspace.open_in_process() as run:
            return settings_of(run.store, _load_model(run, model))

    def _fit_arguments(
        self, embedding: Any, keywords: Mapping[str, Any], like: int | None, retune: Any
    ) -> tuple[Settings, bool]:
        """Return the settings of `fit` or `plan`, and whether to choose again at once."""
        layers = [] if like is None else [self.settings(like).given()]
        layers.append(_given_settings(embedding, keywords))
        if isinstance(retune, str | timedelta):
            return Settings.from_sections(*layers, {"regression": {"retune": retune}}), False
        return Settings.from_sections(*layers), bool(retune)

    @lists_read_options
    def predict(
        self,
        *files: Any,
        unlabelled: bool = False,
        model: int | None = None,
        interval: float | None = None,
        by: str | Sequence[str] | None = None,
        additive: bool = False,
        output: PathOrUrl | None = None,
        per_group: bool = False,
        **options: Unpack[ReadKeywords],
    ) -> pd.DataFrame:
        """Predict the bags in some files or, with no files, the bags of the study.

        Parameters
        ----------
        *files : str, path, data frame, AnnData or Bags
            Input with the same columns as the training data. It is not added to the study.
        unlabelled : bool, default False
            Predict only those bags of the study that have no label.
        model : int, optional
            The number of the model to use. By default the one in service.
        interval : float, optional
            Add conformal intervals at this level, such as 0.9.
        by : str or list of str, optional
            Columns of the points. Split each bag by their values, and predict each subgroup.
        additive : bool, default False
            Predict the subgroups with a model of individuals, so that they average to their bag.
        output : str or path, optional
            Where to write the predictions as well, as for `write_predictions`.
        per_group : bool, default False
            Give one prediction for each group, such as a patient, from the mean of its bags'.
        **options
            How to read the files, as for `add`.

        Returns
        -------
        pandas.DataFrame
            A row for each bag, or for each subgroup.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> _ = study.fit("sliced")
        >>> list(study.predict(interval=0.8).columns)
        ['bag', 'y', 'y_lower', 'y_upper', 'n_points', 'model', 'unusual', 'in_training']
        """
        request = PredictRequest.of(
            files, unlabelled, interval, by, output, True, per_group, additive, **options
        )
        return self._predict(request, model).frame()

    @lists_read_options
    def write_predictions(
        self,
        *files: Any,
        output: PathOrUrl,
        unlabelled: bool = False,
        model: int | None = None,
        interval: float | None = None,
        by: str | Sequence[str] | None = None,
        additive: bool = False,
        per_group: bool = False,
        **options: Unpack[ReadKeywords],
    ) -> PredictResult:
        """Do as `predict` does, but only write the predictions, and never hold them all.

        Parameters
        ----------
        output : str or path
            A folder such as ``"predictions/"``, which the workers fill with Parquet parts, or one
            ``.csv`` or ``.parquet`` file.
        *files, unlabelled, model, interval, by, additive, per_group, **options
            As for `predict`.

        Returns
        -------
        PredictResult
            How many predictions there are, and how many are flagged.

        Examples
        --------
        >>> import pandas as pd
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> _ = study.fit("sliced")
        >>> study.write_predictions(output="predictions/").n_predictions
        20
        >>> pd.read_parquet("predictions").shape
        (20, 6)
        """
        asked = (unlabelled, interval, by, output)
        request = PredictRequest.of(files, *asked, False, per_group, additive, **options)
        return self._predict(request, model).result

    def _predict(self, request: PredictRequest, model: int | None) -> Predictions:
        if not request.by and (predictor := self._resident.predictor(request.sources, model)):
            return predictor.of_files(request)
        with self._workspace.open_for_input() as run:
            return predict_with_study(run, self._workspace.executor_for, model, request)

    @lists_read_options
    def explain(
        self,
        *files: Any,
        by: str | Sequence[str] | None = None,
        model: int | None = None,
        output: PathOrUrl | None = None,
        obs: bool = False,
        **options: Unpack[ReadKeywords],
    ) -> pd.DataFrame:
        """Return each point's influence on its bag's prediction, in some files or in the study.

        It is the rate at which the prediction changes as the bag's weights move towards the point.
        It describes the model, and not a cause.

        Parameters
        ----------
        *files, model, **options
            As for `predict`.
        by : str or list of str, optional
            Columns of the points, such as their types. Sum the influences over their values.
        output : str or path, optional
            Where to write the table as well, as for `write_explanation`.
        obs : bool, default False
            Also add the influences to the ``obs`` of the one AnnData that is given.

        Returns
        -------
        pandas.DataFrame
            A row for each point in the order of the input, or for each value of `by`. The points
            of one AnnData or pandas frame keep their index.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> _ = study.fit("sliced")
        >>> table = study.explain()
        >>> list(table.columns), len(table)
        (['bag', 'row', 'y_influence'], 400)
        """
        request = explain_request(files, by, output, True, **options)
        with self._workspace.open_for_input() as run:
            predictor = study_predictor(
                run, self._workspace.executor_for, model, not request.sources
            )
            return explain_as_frame(predictor, request, obs)

    @lists_read_options
    def write_explanation(
        self,
        *files: Any,
        output: PathOrUrl,
        by: str | Sequence[str] | None = None,
        model: int | None = None,
        folds: int | None = None,
        **options: Unpack[ReadKeywords],
    ) -> ExplainResult:
        """Write the table of `explain` without holding it all, and find the `populations`.

        Parameters
        ----------
        output : str or path
            A ``.csv`` or ``.parquet`` file, or a folder for Parquet parts. If the input is one
            ``.h5ad`` file, it may be a new one, which is a copy with the influences in its ``obs``.
        *files, by, model, **options
            As for `explain`.
        folds : int, optional
            As for `populations`.

        Returns
        -------
        ExplainResult
            How many rows there are, and the ``populations`` or the first ``types``.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> _ = study.fit("sliced")
        >>> study.write_explanation(output="influences.parquet", folds=0).n_rows
        400
        """
        return self._explain(explain_request(files, by, output, False, **options), model, folds)

    @lists_read_options
    def populations(
        self,
        *files: Any,
        model: int | None = None,
        folds: int | None = None,
        **options: Unpack[ReadKeywords],
    ) -> list[Population]:
        """Cluster the influential points of some files, or of the study's bags.

        Parameters
        ----------
        *files, model, **options
            As for `predict`.
        folds : int, optional
            Test each population's stability by fitting again in this many folds, or in none if it
            is 0. By default there are 5 for the study's own bags, and none for files.

        Returns
        -------
        list of Population
            Those of each target, with the most important first. Each has a ``name``, its
            ``share_high`` and ``share_low``, and whether it is ``stable``.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> _ = study.fit("sliced")
        >>> study.populations(folds=2)[0].folds
        2
        """
        request = explain_request(files, None, None, False, **options)
        return self._explain(request, model, folds).populations

    def _explain(
        self, request: PredictRequest, model: int | None, folds: int | None
    ) -> ExplainResult:
        from distreg_dask.analysis.stability import explain_with_populations

        with self._workspace.open_for_input() as run:
            needs_bags = bool(folds or not request.sources)
            predictor = study_predictor(run, self._workspace.executor_for, model, needs_bags)
            return explain_with_populations(predictor, request, folds)

    @lists_settings
    def evaluate(
        self,
        embedding: str | Embedding | Settings = "auto",
        *,
        folds: int = 5,
        group: str | None = None,
        split: str | None = None,
        seed: int = 0,
        importance: bool = False,
        output: PathOrUrl | None = None,
        backtest: bool = False,
        horizon: str | timedelta | None = None,
        gap: str | timedelta | None = None,
        plot: PathOrUrl | None = None,
        **settings: Unpack[FitKeywords],
    ) -> Evaluation:
        """Cross-validate `fit`, with its automatic choices, and compare it with baselines.

        Parameters
        ----------
        embedding, **settings
            As for `fit`.
        folds : int, default 5
            The number of folds.
        group : str, optional
            A column with one value per bag. Bags with the same value go into the same fold.
        split : str, optional
            A column with one value per bag that names its fold, or marks it ``train`` or ``test``.
        seed : int, default 0
            The random seed that assigns bags to folds.
        importance : bool, default False
            Also measure how much the model relies on each column and view.
        output : str or path, optional
            A ``.csv`` or ``.parquet`` file for the out-of-fold predictions.
        backtest : bool, default False
            Predict each fold from earlier bags only. A study with times does so unless it is given
            a `group` or a `split`.
        horizon, gap : str or timedelta, optional
            The time that each fold of a backtest spans, such as ``"60d"``, and the time that is
            left unused before it. By default the folds share the later half of the bags.
        plot : str or path, optional
            A ``.png`` file for a backtest's error over time.

        Returns
        -------
        Evaluation
            For each target, the ``scores`` of the model and the baselines, and one of ``verdicts``.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> sorted(study.evaluate("sliced", folds=2).scores["y"])
        ['bag_mean', 'boosted_trees', 'constant', 'model']
        """
        from distreg_dask.analysis.backtest import Backtest
        from distreg_dask.analysis.evaluate import evaluate

        checked, forward = _make_settings(embedding, settings), None
        if backtest or (horizon, gap, plot) != (None, None, None):
            forward = Backtest.of(horizon, gap)
        if plot is not None and not os.fspath(plot).lower().endswith(".png"):
            raise InputError("--plot writes a PNG picture. End its name in .png.")
        with self._workspace.open_for_analysis() as run:
            result = evaluate(run, checked, folds, group, split, seed, importance, output, forward)
        if plot is not None:
            from distreg_dask.report import write_backtest

            write_backtest(result, plot)
        return result

    @lists_settings
    def advise(
        self, embedding: str | Embedding | Settings = "auto", **settings: Unpack[FitKeywords]
    ) -> Advice:
        """Measure whether more bags, or more points in each, would improve the model.

        Parameters
        ----------
        embedding, **settings
            As for `fit`.

        Returns
        -------
        Advice
            The learning ``curve``, and the conclusions as ``sentences``.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> study.advise("sliced").metric
        'R²'
        """
        from distreg_dask.analysis.advise import advise

        checked = _make_settings(embedding, settings)
        with self._workspace.open_for_analysis() as run:
            return advise(run, checked)

    def report(self, output: PathOrUrl, model: int | None = None) -> None:
        """Write one self-contained HTML page about the study and a model.

        Parameters
        ----------
        output : str or path
            The ``.html`` file to write.
        model : int, optional
            The number of the model to use. By default the one in service.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> _ = study.fit("sliced")
        >>> study.report("report.html")
        """
        from distreg_dask.report import write_report

        with self._workspace.open_for_analysis() as run:
            write_report(run, _load_model(run, model), output)

    def refresh(self, config: Config | PathOrUrl, *, only_embed: bool = False) -> Refresh:
        """Add new files, check, fit and predict, as ``distreg run`` does but without Prefect.

        Parameters
        ----------
        config : Config, str or path
            A loaded config, or the path of a config file.
        only_embed : bool, default False
            Add and embed, as the ``embed`` flow does, but neither fit nor predict.

        Returns
        -------
        Refresh
            What each step did. A breached check is listed in ``breaches``, and is not raised.

        Examples
        --------
        >>> from pathlib import Path
        >>> _ = Path("bags.csv").write_text("bag,x,y\\na,0.5,1\\na,1.5,1\\n")
        >>> _ = Path("config.toml").write_text('[data]\\nfiles = "*.csv"\\ntarget = "y"')
        >>> Study("study").refresh("config.toml").add.added
        1
        """
        from distreg_dask.config import Config
        from distreg_dask.refresh import refresh

        loaded = config if isinstance(config, Config) else Config.load(config)
        return refresh(self._workspace, loaded, only_embed)

    def accept(self, *, append: bool = False) -> Decision:
        """Accept the breaches that the last scheduled run found.

        A held model enters service, the deliveries in breach are no longer checked, and the next
        run takes in the files that were held. What has changed since that run is still checked.

        Parameters
        ----------
        append : bool
            Add the rows of the held files to those that they may repeat, and replace none.

        Returns
        -------
        Decision
            The ``breaches`` that were settled, their ``files``, and the ``model`` in service.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> study.accept().changed
        False
        """
        from distreg_dask.refresh import accept

        return accept(self._workspace, append)

    def reject(self, *files: PathOrUrl | Iterable[PathOrUrl]) -> Decision:
        """Withdraw the deliveries that are in breach, and restore what they displaced.

        A held model never enters service. Later runs do not take the same content in again.

        Parameters
        ----------
        *files : str, path, or list of those
            Withdraw the latest delivery under each of these names instead, in breach or not.

        Returns
        -------
        Decision
            The ``files`` that were withdrawn, and in ``add`` what that did to the bags.

        Examples
        --------
        >>> from pathlib import Path
        >>> _ = Path("bags.csv").write_text("bag,x,y\\na,0.5,1\\na,1.5,1\\n")
        >>> _ = Path("config.toml").write_text('[data]\\nfiles = "*.csv"\\ntarget = "y"')
        >>> _ = Study("study").refresh("config.toml")
        >>> Study("study").reject("bags.csv").add.removed
        1
        """
        from distreg_dask.refresh import reject

        return reject(self._workspace, [os.fspath(name) for name in flatten(files)])

    def history(self, last: int | None = None) -> History:
        """Return the record of the scheduled runs, and of each `accept` and `reject`.

        Parameters
        ----------
        last : int, optional
            Return only this many of the newest entries.

        Returns
        -------
        History
            Its ``runs``, oldest first, say what came in, the scores, the breaches and the model.

        Examples
        --------
        >>> from pathlib import Path
        >>> _ = Path("bags.csv").write_text("bag,x,y\\na,0.5,1\\na,1.5,1\\n")
        >>> _ = Path("config.toml").write_text('[data]\\nfiles = "*.csv"\\ntarget = "y"')
        >>> _ = Study("study").refresh("config.toml")
        >>> [(entry.run, entry.outcome, entry.n_bags) for entry in Study("study").history().runs]
        [(1, 'ok', 1)]
        """
        if last is not None and last < 1:
            raise InputError(f"--last is {last}, but should be at least 1.")
        with self._workspace.open_in_process() as run:
            return history.read(run.store, last)

    def verify(self) -> Verification:
        """Check every stored byte against its checksum.

        Returns
        -------
        Verification
            Whether the study is ``ok``, and each ``damaged`` object with its remedy.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> study.verify().ok
        True
        """
        from distreg_dask.upkeep import verify

        return verify(self._workspace)

    def gc(self, keep: int = 3, *, dry_run: bool = False) -> Collection:
        """Compact the study, and delete what its kept models do not need.

        Parameters
        ----------
        keep : int, default 3
            How many of the newest models to keep, besides those in service or held.
        dry_run : bool, default False
            Report what would be freed, but change nothing.

        Returns
        -------
        Collection
            What was kept and freed. If the study is in use, nothing is freed and ``busy`` says so.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> _ = study.fit("sliced")
        >>> study.gc(keep=1).kept_models
        [1]
        """
        from distreg_dask.upkeep import collect

        return collect(self._workspace, keep, dry_run)

    def pin(self, model: int | None) -> None:
        """Keep one model in service, whatever is fitted later.

        Parameters
        ----------
        model : int or None
            The model's number, or None to unpin, which lets later models into service.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> _ = study.fit("sliced")
        >>> study.pin(1)
        >>> study.status().pinned
        1
        """
        from distreg_dask.upkeep import pin

        pin(self._workspace, model)

    def status(self) -> Status:
        """Summarise the study's bags, versions, models and disk use.

        Returns
        -------
        Status

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> study.status().n_points
        400
        """
        with self._workspace.open_in_process():
            return status(self._workspace.store, FOLDERS)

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
            loaded = _load_model(run, model)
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
                run, catalogs.load(run.store), _load_model(run, model)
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
            loaded = _load_model(run, model)
            stored = StudyEmbeddings.of(run, catalogs.load(run.store), loaded)
        tile = partial(stored.tile, None if distances else loaded.kernel)
        return LazyArray(stored.ids.astype(object), lazy_array([stored.sizes] * 2, "float64", tile))

    def close(self) -> None:
        """Stop any cluster that the study started. The study can still be used afterwards.

        Examples
        --------
        >>> study = Study("study")
        >>> study.close()
        """
        self._workspace.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Study({self.location!r})"


def _load_model(run: Run, number: int | None) -> models.Model:
    return with_recovery(run, partial(models.load, run.store, number))


def _make_settings(embedding: Any, keywords: Mapping[str, Any]) -> Settings:
    """Check the arguments that `fit`, `plan`, `evaluate` and `advise` share."""
    return Settings.from_sections(_given_settings(embedding, keywords))


def _given_settings(embedding: Any, keywords: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return, by section, the settings that a caller has given."""
    if isinstance(embedding, Settings) and not keywords:
        return embedding.given()
    for key in keywords.keys() & {"workers", "scheduler", "memory", "dashboard"}:
        raise InputError(f"{key} belongs to the study, not to one fit: give it to Study(...).")
    return sections_of(keywords if embedding is _AUTO else {"name": embedding, **keywords})
