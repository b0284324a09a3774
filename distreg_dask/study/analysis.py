"""The methods of `Study` for judging a model."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import TYPE_CHECKING, Unpack

from distreg_dask.core.embeddings import Embedding
from distreg_dask.errors import InputError
from distreg_dask.keywords import (
    FitKeywords,
    lists_settings,
)
from distreg_dask.output import PathOrUrl
from distreg_dask.settings import Settings
from distreg_dask.study.base import StudyBase, load_model, make_settings

if TYPE_CHECKING:
    from distreg_dask.analysis.advise import Advice
    from distreg_dask.analysis.evaluate import Evaluation


class AnalysisMethods(StudyBase):
    """The part of `Study` for judging a model."""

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

        checked, forward = make_settings(embedding, settings), None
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

        checked = make_settings(embedding, settings)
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
            write_report(run, load_model(run, model), output)
