"""The methods of `Study` for predicting and explaining."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from distreg_dask.keywords import (
    ReadKeywords,
    lists_read_options,
)
from distreg_dask.output import PathOrUrl
from distreg_dask.pipeline.explain.driver import ExplainResult, explain_as_frame, explain_request
from distreg_dask.pipeline.explain.populations import Population
from distreg_dask.pipeline.predict.driver import predict_with_study, study_predictor
from distreg_dask.pipeline.predict.request import PredictRequest
from distreg_dask.pipeline.predict.results import Predictions, PredictResult
from distreg_dask.study.base import StudyBase

if TYPE_CHECKING:
    import pandas as pd


class PredictingMethods(StudyBase):
    """The part of `Study` for predicting and explaining."""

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

    def _predict(self, request: PredictRequest, model: int | None) -> Predictions:
        if not request.by and (predictor := self._resident.predictor(request.sources, model)):
            return predictor.of_files(request)
        with self._workspace.open_for_input() as run:
            return predict_with_study(run, self._workspace.executor_for, model, request)

    def _explain(
        self, request: PredictRequest, model: int | None, folds: int | None
    ) -> ExplainResult:
        from distreg_dask.analysis.stability import explain_with_populations

        with self._workspace.open_for_input() as run:
            needs_bags = bool(folds or not request.sources)
            predictor = study_predictor(run, self._workspace.executor_for, model, needs_bags)
            return explain_with_populations(predictor, request, folds)
