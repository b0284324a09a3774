"""The methods of `Study` for embedding bags and fitting models."""

from __future__ import annotations

import os
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Unpack

from distreg_dask.core.embeddings import Embedding
from distreg_dask.keywords import (
    EmbedKeywords,
    FitKeywords,
    lists_embedding_settings,
    lists_settings,
)
from distreg_dask.output import PathOrUrl
from distreg_dask.pipeline.embed.update import EmbedResult, forget_encoder, update_embeddings
from distreg_dask.pipeline.fit.driver import FitResult, fit
from distreg_dask.pipeline.fit.dry_run import Forecast, forecast
from distreg_dask.pipeline.fit.inputs import settings_of
from distreg_dask.settings import Settings
from distreg_dask.study.base import AUTO, StudyBase, given_settings, load_model, make_settings

if TYPE_CHECKING:
    pass


class FittingMethods(StudyBase):
    """The part of `Study` for embedding bags and fitting models."""

    @lists_embedding_settings
    def embed(
        self,
        embedding: str | Embedding | Settings = AUTO,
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
        self, embedding: str | Embedding | Settings = AUTO, **settings: Unpack[EmbedKeywords]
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
            return forget_encoder(run, make_settings(embedding, settings).embedding)

    @lists_settings
    def fit(
        self,
        embedding: str | Embedding | Settings = AUTO,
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
            A fixed rank for the solver's pivoted Cholesky preconditioner.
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
        embedding: str | Embedding | Settings = AUTO,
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
            return settings_of(run.store, load_model(run, model))

    def _fit_arguments(
        self, embedding: Any, keywords: Mapping[str, Any], like: int | None, retune: Any
    ) -> tuple[Settings, bool]:
        """Return the settings of `fit` or `plan`, and whether to choose again at once."""
        layers = [] if like is None else [self.settings(like).given()]
        layers.append(given_settings(embedding, keywords))
        if isinstance(retune, str | timedelta):
            return Settings.from_sections(*layers, {"regression": {"retune": retune}}), False
        return Settings.from_sections(*layers), bool(retune)
