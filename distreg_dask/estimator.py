"""The scikit-learn estimators. They run the same pipeline as a study, on a store in memory."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import IO, Any, ClassVar, Self, Unpack

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.validation import check_is_fitted

from distreg_dask.artifacts import models
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import MODELS
from distreg_dask.artifacts.models import Model
from distreg_dask.base_estimator import (
    BagEstimator,
    accepts_x,
    as_seed,
    custom_embeddings,
    register_embeddings,
)
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.table import Table, factorize, grouped
from distreg_dask.errors import InputError
from distreg_dask.in_memory import (
    classes_as_text,
    make_labelled_study,
    parse_classes,
    target_names,
    with_distinct_ids,
)
from distreg_dask.keywords import ReadKeywords, lists_read_options
from distreg_dask.output import PathOrUrl, atomic_write
from distreg_dask.pipeline.explain.driver import explain, explain_as_frame, explain_request
from distreg_dask.pipeline.explain.populations import outputs_of
from distreg_dask.pipeline.fit.driver import fit
from distreg_dask.pipeline.fit.inputs import settings_of
from distreg_dask.pipeline.predict import model_file
from distreg_dask.pipeline.predict.predictor import Predictor
from distreg_dask.pipeline.predict.request import PredictRequest
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import Schema
from distreg_dask.readers.sources import is_anndata_object
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_dask.settings import Settings
from distreg_storage import Ledger, Store

# A key of a model's summary. It is set if `y` had shape (n, 1), so that predictions do too.
_AS_COLUMN = "labels_as_column"

_MOST_FRACTIONAL_CLASSES = 20


class _KernelEstimator(BagEstimator):
    """What the regressor and the classifier share: parameters, fitting, saving and loading."""

    _task: ClassVar[str]
    __metadata_request__predict: ClassVar[dict[str, Any]] = {"bags": UNUSED}
    __metadata_request__predict_proba: ClassVar[dict[str, Any]] = {"bags": UNUSED}

    def __init__(
        self,
        embedding: Any = "auto",
        kernel: str = "auto",
        length_scale: float | str = "auto",
        ridge: float | str = "auto",
        standardize: bool = True,
        fit_intercept: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.embedding = embedding
        self.kernel = kernel
        self.length_scale = length_scale
        self.ridge = ridge
        self.standardize = standardize
        self.fit_intercept = fit_intercept
        self.random_state = random_state

    def save(self, path: PathOrUrl) -> None:
        """Write the fitted model as one file, in the same format as ``distreg export``.

        Parameters
        ----------
        path : str or path
            The path or URL to write, such as ``model.zip``.

        Examples
        --------
        >>> bags = [[0.0, 0.2], [0.1, 0.4], [2.0, 2.5], [2.2, 2.3]]
        >>> model = DistributionRegressor("sliced").fit(bags, [1.0, 1.1, 3.0, 3.1])
        >>> model.save("model.zip")
        """
        check_is_fitted(self)
        with atomic_write(path) as file:
            self._write_model(file)

    @classmethod
    def load(cls, path: PathOrUrl) -> Self:
        """Read a model file that `save` or ``distreg export`` wrote. Nothing in it is executed.

        Parameters
        ----------
        path : str or path
            The file's path or URL.

        Returns
        -------
        estimator
            A fitted instance of this class.

        Examples
        --------
        >>> bags = [[0.0, 0.2], [0.1, 0.4], [2.0, 2.5], [2.2, 2.3]]
        >>> model = DistributionRegressor("sliced").fit(bags, [1.0, 1.1, 3.0, 3.1])
        >>> model.save("model.zip")
        >>> DistributionRegressor.load("model.zip").ridge_ == model.ridge_
        True
        """
        with model_file.open_model_file(path) as file:
            store, model = model_file.read(file, path)
        resolved = models.summary(store, model.number)["settings"]
        if resolved["task"] != cls._task:
            other = (
                "DistributionClassifier"
                if resolved["task"] == "classify"
                else "DistributionRegressor"
            )
            raise InputError(f"{path} holds a model of another kind. Load it with {other}.load.")
        asked = settings_of(store, model)
        requested, weights = asked.embedding, asked.regression.class_weight
        keys = ("kernel", "length_scale", "ridge", "standardize", "fit_intercept")
        estimator = cls(
            requested.embedding or "auto",
            **{key: resolved[key] for key in keys},
            random_state=requested.random_state,
        )
        if weights and cls._task == "classify":
            estimator.set_params(class_weight=weights)
        return estimator._set_model(store, model)

    @lists_read_options
    def predict_table(
        self,
        *files: Any,
        interval: float | None = None,
        by: str | Sequence[str] | None = None,
        additive: bool = False,
        **options: Unpack[ReadKeywords],
    ) -> pd.DataFrame:
        """Predict the bags in some files, as `Study.predict` does.

        Parameters
        ----------
        *files : str, path, data frame, AnnData or Bags
            Input with the same columns as the training data.
        interval, by, additive, **options
            As for `Study.predict`.

        Returns
        -------
        pandas.DataFrame
            A row for each bag with its id, or for each subgroup.

        Examples
        --------
        >>> from pathlib import Path
        >>> bags = [[0.0, 0.2], [0.1, 0.4], [2.0, 2.5], [2.2, 2.3]]
        >>> model = DistributionRegressor("sliced").fit(bags, [1.0, 1.1, 3.0, 3.1])
        >>> _ = Path("new.csv").write_text("patient,x1\\na,2.1\\na,2.4\\n")
        >>> model.predict_table("new.csv", bag="patient").patient.tolist()
        ['a']
        """
        check_is_fitted(self)
        request = PredictRequest.of(files, interval=interval, by=by, additive=additive, **options)
        return self._predictor().of_files(_with_input(request)).frame()

    @lists_read_options
    def explain_table(
        self,
        *files: Any,
        by: str | Sequence[str] | None = None,
        output: PathOrUrl | None = None,
        obs: bool = False,
        **options: Unpack[ReadKeywords],
    ) -> pd.DataFrame:
        """Return the influence of each point in some files, as `Study.explain` does.

        Parameters
        ----------
        *files : str, path, data frame, AnnData or Bags
            Input with the same columns as the training data.
        by, output, obs, **options
            As for `Study.explain`.

        Returns
        -------
        pandas.DataFrame
            A row for each point in the order of the input, or for each value of `by`.

        Examples
        --------
        >>> bags = [[0.0, 0.2], [0.1, 0.4], [2.0, 2.5], [2.2, 2.3]]
        >>> model = DistributionRegressor("sliced").fit(bags, [1.0, 1.1, 3.0, 3.1])
        >>> list(model.explain_table({"bag": ["a", "a"], "x1": [0.5, 2.0]}).columns)
        ['bag', 'row', 'y_influence']
        """
        check_is_fitted(self)
        request = _with_input(explain_request(files, by, output, True, **options))
        return explain_as_frame(self._predictor(), request, obs)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if "_model" in state:
            del state["_store"], state["_model"]
            file = io.BytesIO()
            self._write_model(file)
            state["_model_file"] = file.getvalue()
            state["_custom_embeddings"] = custom_embeddings(self._model.space.encoder)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_model_file" in state:
            register_embeddings(state.pop("_custom_embeddings"))
            file = io.BytesIO(state.pop("_model_file"))
            state["_store"], state["_model"] = model_file.read(file, "The pickled model")
        super().__setstate__(state)

    def _write_model(self, file: IO[bytes]) -> None:
        model_file.write(Run(self._store, ThreadExecutor()), self._model, Catalog(), file)

    def _fit(
        self,
        bags: BagArray,
        columns: dict[str, Array],
        groups: Any,
        weights: Any,
        as_column: bool = False,
    ) -> Self:
        parameters = {**self.get_params(deep=False), "random_state": as_seed(self.random_state)}
        settings = Settings.from_keywords(**parameters, task=self._task)
        run = make_labelled_study(bags, columns, groups, weights)
        fit(run, settings)
        model = models.load(run.store)
        if as_column:
            entry = {**models.summary(run.store, model.number), _AS_COLUMN: True}
            run.store.write(Ledger(run.store, MODELS).key(model.number), entry)
        if bags.read_as is not None:
            model = replace(model, read_as=Schema.from_json(bags.read_as))
        # Keep the model and its bags' embeddings, but not the points.
        return self._set_model(model_file.detached(run.store, model), model)

    def _set_model(self, store: Store, model: Model) -> Self:
        """Keep a model and the store of its embeddings, and set the fitted attributes from them."""
        self._store, self._model = store, model
        summary = models.summary(store, model.number)
        self._as_column = bool(summary.get(_AS_COLUMN))
        self.kernel_ = model.kernel.name
        self.length_scale_ = model.kernel.length_scale
        self.ridge_ = summary["settings"]["ridge"]
        self.views_ = model.space.weights()
        self.solver_ = summary["solver"]
        self.n_features_in_ = len(model.schema.features)
        return self

    def _predict_columns(self, bags: Any, level: float | None = None) -> Table:
        """Return the predictions by column name, with intervals if a `level` is given."""
        check_is_fitted(self)
        return self._predictor().of_files(replace(_request(bags), interval=level)).table

    def _explain(self, bags: Any, wanted: Sequence[tuple[str, str | None]]) -> list[Array]:
        """Return, for each bag, a column of influences for each `wanted` target and class."""
        table = explain(self._predictor(), _request(bags)).table
        outputs = [(target.name, name) for target, name in outputs_of(self._model.targets)]
        columns = dict(zip(outputs, [*table.values()][-len(outputs) :], strict=True))
        values = np.column_stack([columns[key] for key in wanted])
        # Only the first id of each run of equal ones is looked up.
        ids = next(iter(table.values()))
        starts = np.flatnonzero(np.r_[True, ids[1:] != ids[:-1]][: len(ids)])
        owners = factorize(ids[starts])[1].repeat(np.diff(starts, append=len(ids)))
        return [values[rows] for _, rows in grouped(owners)]

    def _predictor(self) -> Predictor:
        return Predictor(Run(self._store, ThreadExecutor()), self._model, Catalog())


def _with_input(request: PredictRequest) -> PredictRequest:
    if not request.sources:
        raise InputError("An estimator holds no bags of its own. Give it files, or data in memory.")
    return request


def _request(bags: Any) -> PredictRequest:
    """Ask for every one of some bags, or of those in files or AnnData, since no id comes back."""
    items = list(bags) if isinstance(bags, list | tuple | pd.Series) and len(bags) else [bags]
    if not all(isinstance(item, str | os.PathLike) or is_anndata_object(item) for item in items):
        return PredictRequest.of([with_distinct_ids(bags)])
    request = PredictRequest.of(items, min_points=1)
    if len(request.sources) < len(items):
        raise InputError("A file is given twice, and would be read only once. Give each once.")
    return request


class DistributionRegressor(RegressorMixin, _KernelEstimator):  # type: ignore[misc]
    """Kernel ridge regression on bags of points.

    Parameters
    ----------
    embedding : str or Embedding, default "auto"
        An embedding or its name, or ``"auto"`` to choose a weighted set of them.
    kernel : {"auto", "gaussian", "laplace", "matern32", "matern52", "cauchy", "linear"}
        The kernel between embedded bags.
    length_scale : float or "auto", default "auto"
        The distance between embedded bags that the kernel counts as 1.
    ridge : float or "auto", default "auto"
        The penalty λ in (K + nλI)α = Y − Ȳ. scikit-learn's ``alpha`` is nλ.
    standardize : bool, default True
        Z-score the numeric columns, with every bag weighing the same.
    fit_intercept : bool, default True
        Whether Ȳ is the mean of the labels, or 0.
    random_state : int, RandomState or None, default 0
        The seed of the embedding, and of the sample of bags on which settings are chosen.

    Attributes
    ----------
    kernel_ : str
        The kernel that was given or chosen.
    length_scale_, ridge_ : float
        The length scale and the ridge that were given or chosen.
    views_ : dict
        The weight of each view in the squared distance between bags.
    solver_ : dict
        The solver's ``iterations``, ``passes`` and ``residual``, and whether it ``converged``.
    n_features_in_ : int
        The number of columns of the points.

    Examples
    --------
    >>> import numpy as np
    >>> from distreg_dask import DistributionRegressor
    >>> spreads = np.linspace(0.5, 2, 40)
    >>> bags = [np.random.default_rng(0).normal(0, spread, (50, 2)) for spread in spreads]
    >>> model = DistributionRegressor("sliced").fit(bags[::2], spreads[::2])
    >>> model.score(bags[1::2], spreads[1::2]) > 0.9
    True
    """

    _task = "regress"

    @accepts_x
    def fit(self, bags: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model to labelled bags.

        Parameters
        ----------
        bags : Bags, list of (N_i, d) arrays, or (n, N, d) array
            The training bags.
        y : (n,) or (n, T) array
            The label of each bag, for one target or for T.
        sample_weight : (n,) array, optional
            How much each bag counts. A weight of 2 is as a repeated bag, and 0 leaves it out.
        groups : (n,) array, optional
            Bags that share a value, such as a patient's, are held out together whenever settings
            are chosen or predictions are calibrated.

        Returns
        -------
        self

        Examples
        --------
        >>> bags = [[0.0, 0.2], [0.1, 0.4], [2.0, 2.5], [2.2, 2.3]]
        >>> model = DistributionRegressor("sliced").fit(bags, [1.0, 1.1, 3.0, 3.1])
        >>> model.n_features_in_
        1
        """
        try:
            labels = np.asarray(y, np.float64)
        except (TypeError, ValueError):
            raise InputError(
                "y must hold numbers. For classes, use DistributionClassifier."
            ) from None
        if labels.ndim not in (1, 2) or not labels.size:
            raise InputError(f"y has shape {labels.shape}. Give (bags,) or (bags, targets).")
        matrix = labels.reshape(len(labels), -1)
        columns = dict(zip(target_names(y, matrix.shape[1]), matrix.T, strict=True))
        as_column = labels.shape[1:] == (1,)
        return self._fit(with_distinct_ids(bags), columns, groups, sample_weight, as_column)

    @accepts_x
    def predict(self, bags: Any) -> Array:
        """Predict the label of each bag.

        Parameters
        ----------
        bags : Bags, list of (N_i, d) arrays, (n, N, d) array, paths or AnnData
            Bags with the same columns as the training bags.

        Returns
        -------
        (n,) or (n, T) array
            The predictions, with as many dimensions as `y` had.

        Examples
        --------
        >>> bags = [[0.0, 0.2], [0.1, 0.4], [2.0, 2.5], [2.2, 2.3]]
        >>> model = DistributionRegressor("sliced").fit(bags, [1.0, 1.1, 3.0, 3.1])
        >>> model.predict([[2.1, 2.4]]).round()
        array([3.])
        """
        return self._stack_targets(self._predict_columns(bags), "")

    @accepts_x
    def predict_interval(self, bags: Any, level: float = 0.9) -> tuple[Array, Array]:
        """Predict a conformal interval for the label of each bag.

        Parameters
        ----------
        bags : Bags, list of (N_i, d) arrays, (n, N, d) array, paths or AnnData
            Bags with the same columns as the training bags.
        level : float, default 0.9
            The share of true labels that the intervals should cover.

        Returns
        -------
        lower, upper : arrays
            The ends of the intervals, each with the shape of `predict`'s result.

        Examples
        --------
        >>> bags = [[0.0, 0.2], [0.1, 0.4], [2.0, 2.5], [2.2, 2.3]]
        >>> model = DistributionRegressor("sliced").fit(bags, [1.0, 1.1, 3.0, 3.1])
        >>> lower, upper = model.predict_interval([[2.1, 2.4]], level=0.75)
        >>> lower < upper
        array([ True])
        """
        columns = self._predict_columns(bags, level)
        return self._stack_targets(columns, "_lower"), self._stack_targets(columns, "_upper")

    @accepts_x
    def explain(self, bags: Any) -> list[Array]:
        """Return each point's influence on its bag's prediction.

        It is the rate at which that changes as the bag's weights move towards the point.

        Parameters
        ----------
        bags
            As for `predict`.

        Returns
        -------
        list of (N_i,) or (N_i, T) arrays
            One for each bag, with as many dimensions as `y` had. Its weighted mean is 0.

        Examples
        --------
        >>> bags = [[0.0, 0.2], [0.1, 0.4], [2.0, 2.5], [2.2, 2.3]]
        >>> model = DistributionRegressor("sliced").fit(bags, [1.0, 1.1, 3.0, 3.1])
        >>> model.explain([[0.3, 1.0, 2.2]])[0] > 0
        array([False, False,  True])
        """
        check_is_fitted(self)
        names = [(target.name, None) for target in self._model.targets if not target.classes]
        is_flat = len(names) == 1 and not self._as_column
        return [values[:, 0] if is_flat else values for values in self._explain(bags, names)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _stack_targets(self, columns: Table, suffix: str) -> Array:
        names = [target.name + suffix for target in self._model.targets if not target.classes]
        stacked = np.column_stack([columns[name] for name in names])
        return stacked[:, 0] if len(names) == 1 and not self._as_column else stacked


class DistributionClassifier(ClassifierMixin, _KernelEstimator):  # type: ignore[misc]
    """Classification of bags, by regression on one-hot labels with calibrated probabilities.

    Parameters
    ----------
    embedding, kernel, length_scale, ridge, standardize, fit_intercept, random_state
        As for `DistributionRegressor`.
    class_weight : "balanced" or dict, optional
        How much each class counts. ``"balanced"`` gives all of them the same total weight. The
        probabilities are then those of a population with such shares.

    Attributes
    ----------
    classes_ : (C,) array
        The classes in sorted order, with the type that `y` had.
    kernel_, length_scale_, ridge_, views_, solver_, n_features_in_
        As for `DistributionRegressor`.

    Examples
    --------
    >>> import numpy as np
    >>> from distreg_dask import DistributionClassifier
    >>> spreads = np.linspace(0.5, 2, 40)
    >>> bags = [np.random.default_rng(0).normal(0, spread, (50, 2)) for spread in spreads]
    >>> model = DistributionClassifier("sliced").fit(bags, np.where(spreads > 1, "wide", "narrow"))
    >>> model.predict([bags[0], bags[-1]]).tolist()
    ['narrow', 'wide']
    """

    _task = "classify"
    class_weight: Any = None  # Release 0.1.0 pickled none.

    def __init__(
        self,
        embedding: Any = "auto",
        kernel: str = "auto",
        length_scale: float | str = "auto",
        ridge: float | str = "auto",
        standardize: bool = True,
        fit_intercept: bool = True,
        random_state: Any = 0,
        class_weight: Any = None,
    ) -> None:
        super().__init__(
            embedding, kernel, length_scale, ridge, standardize, fit_intercept, random_state
        )
        self.class_weight = class_weight

    @accepts_x
    def fit(self, bags: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model to labelled bags.

        Parameters
        ----------
        bags : Bags, list of (N_i, d) arrays, or (n, N, d) array
            The training bags.
        y : (n,) array
            The class of each bag, as text, numbers or booleans.
        sample_weight : (n,) array, optional
            How much each bag counts. A weight of 2 is as a repeated bag, and 0 leaves it out.
        groups : (n,) array, optional
            Bags that share a value, such as a patient's, are held out together whenever settings
            are chosen or predictions are calibrated.

        Returns
        -------
        self

        Examples
        --------
        >>> bags = [[0.0, 0.2], [0.1, 0.4], [2.0, 2.5], [2.2, 2.3]]
        >>> model = DistributionClassifier("sliced").fit(bags, ["low", "low", "high", "high"])
        >>> model.classes_.tolist()
        ['high', 'low']
        """
        labels = np.asarray(y)
        if labels.ndim != 1:
            raise InputError(f"y has shape {labels.shape}. Give one class per bag.")
        missing = pd.isna(labels)
        odd = labels[~missing & (labels != labels.round())] if labels.dtype.kind == "f" else []
        # A few values that repeat are classes, such as doses of 0.5 and 1.5.
        if len(odd) and len(np.unique(labels)) > min(_MOST_FRACTIONAL_CLASSES, len(labels) // 2):
            raise InputError(
                f"Unknown label type: y is continuous, with values such as {odd[0]:g}. Use "
                "DistributionRegressor, or give the classes as text."
            )
        text = np.where(missing, "", classes_as_text(labels))
        self._fit(with_distinct_ids(bags), {target_names(y, 1)[0]: text}, groups, sample_weight)
        self.classes_ = np.unique(labels)
        return self

    @accepts_x
    def predict_proba(self, bags: Any) -> Array:
        """Predict the probability of each class for each bag.

        Parameters
        ----------
        bags : Bags, list of (N_i, d) arrays, (n, N, d) array, paths or AnnData
            Bags with the same columns as the training bags.

        Returns
        -------
        (n, C) array
            The probabilities, with columns in the order of `classes_`.

        Examples
        --------
        >>> bags = [[0.0, 0.2], [0.1, 0.4], [2.0, 2.5], [2.2, 2.3]]
        >>> model = DistributionClassifier("sliced").fit(bags, ["low", "low", "high", "high"])
        >>> model.predict_proba([[2.1, 2.4]]).shape
        (1, 2)
        """
        columns, target = self._predict_columns(bags), self._model.targets[0]
        names = classes_as_text(self.classes_)
        return np.column_stack([columns[f"{target.name}_p_{name}"] for name in names])

    @accepts_x
    def predict(self, bags: Any) -> Array:
        """Predict the most probable class of each bag.

        Parameters
        ----------
        bags : Bags, list of (N_i, d) arrays, (n, N, d) array, paths or AnnData
            Bags with the same columns as the training bags.

        Returns
        -------
        (n,) array
            Elements of `classes_`.

        Examples
        --------
        >>> bags = [[0.0, 0.2], [0.1, 0.4], [2.0, 2.5], [2.2, 2.3]]
        >>> model = DistributionClassifier("sliced").fit(bags, ["low", "low", "high", "high"])
        >>> model.predict([[2.1, 2.4]]).tolist()
        ['high']
        """
        best = self.predict_proba(bags).argmax(axis=1)
        classes: Array = self.classes_[best]
        return classes

    @accepts_x
    def explain(self, bags: Any) -> list[Array]:
        """Return each point's influence on its bag's probabilities.

        It is the rate at which that changes as the bag's weights move towards the point.

        Parameters
        ----------
        bags
            As for `predict`.

        Returns
        -------
        list of (N_i, C) arrays
            One for each bag, with columns in the order of `classes_`. Its weighted mean is 0.

        Examples
        --------
        >>> bags = [[0.0, 0.2], [0.1, 0.4], [2.0, 2.5], [2.2, 2.3]]
        >>> model = DistributionClassifier("sliced").fit(bags, ["low", "low", "high", "high"])
        >>> model.explain([[0.3, 1.0, 2.2]])[0].shape
        (3, 2)
        """
        check_is_fitted(self)
        return self._explain(
            bags, [(self._model.targets[0].name, c) for c in classes_as_text(self.classes_)]
        )

    def _set_model(self, store: Store, model: Model) -> Self:
        if len(model.targets) > 1:
            raise InputError("The model has several targets. Predict them with `distreg predict`.")
        self.classes_ = parse_classes(model.targets[0].classes)
        return super()._set_model(store, model)
