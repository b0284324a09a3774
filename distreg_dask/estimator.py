"""scikit-learn estimators. They run a study's pipeline, on a store in memory."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from distreg_dask.artifacts import models
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import MODELS
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings import embedding_class
from distreg_dask.core.table import Table
from distreg_dask.errors import InputError
from distreg_dask.in_memory import (
    as_classes,
    distinct,
    labelled_study_of,
    target_names,
    typed_classes,
)
from distreg_dask.output import PathOrUrl, replacing
from distreg_dask.pipeline.fit.driver import fit, settings_of
from distreg_dask.pipeline.predict import model_file
from distreg_dask.pipeline.predict.frames import opened
from distreg_dask.pipeline.predict.predictor import Predictor
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import ReadOptions, expand
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_dask.settings import Settings
from distreg_storage import Ledger, Store

# In a model's entry: its one target came as (n, 1), and so its predictions are columns too.
_AS_COLUMN = "labels_as_column"


def seed_of(random_state: Any) -> Any:
    """scikit-learn's None or ``RandomState`` as a seed."""
    if random_state is None:
        random_state = np.random.RandomState()
    return (
        random_state.randint(2**31)
        if isinstance(random_state, np.random.RandomState)
        else random_state
    )


class BagEstimator(BaseEstimator):  # type: ignore[misc]
    """An estimator whose samples are bags."""

    embedding: Any

    def set_params(self, **parameters: Any) -> Self:
        """As scikit-learn's, and ``embedding__...`` also reaches an embedding given by name."""
        name = parameters.get("embedding", self.embedding)
        if isinstance(name, str) and any(key.startswith("embedding__") for key in parameters):
            if name == "auto":
                raise InputError(
                    "The embedding 'auto' has no arguments. Name one, such as 'sliced'."
                )
            parameters["embedding"] = embedding_class(name)()
        super().set_params(**parameters)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags


class _KernelEstimator(BagEstimator):
    _task: ClassVar[str]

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
        """Write the same model file as ``distreg export``."""
        check_is_fitted(self)
        with replacing(path) as file:
            model_file.write(Run(self._store, ThreadExecutor()), self._model, Catalog(), file)

    @classmethod
    def load(cls, path: PathOrUrl) -> Self:
        """Read a model file, from `save` or from ``distreg export``."""
        with opened(path) as file:
            store, model = model_file.read(file, path)
        about = models.summary(store, model.number)["settings"]
        if about["task"] != cls._task:
            other = (
                "DistributionClassifier" if about["task"] == "classify" else "DistributionRegressor"
            )
            raise InputError(f"{path} holds a model of another kind. Load it with {other}.load.")
        asked = settings_of(store, model).embedding
        keys = ("kernel", "length_scale", "ridge", "standardize", "fit_intercept")
        return cls(
            asked.embedding or "auto",
            **{key: about[key] for key in keys},
            random_state=asked.random_state,
        )._adopt(store, model)

    def _fit(self, bags: BagArray, columns: dict[str, Array], as_column: bool = False) -> Self:
        parameters = {**self.get_params(deep=False), "random_state": seed_of(self.random_state)}
        settings = Settings.from_keywords(**parameters, task=self._task)
        run = labelled_study_of(bags, columns)
        fit(run, settings)
        model = models.load(run.store)
        if as_column:
            entry = {**models.summary(run.store, model.number), _AS_COLUMN: True}
            run.store.write(Ledger(run.store, MODELS).key(model.number), entry)
        # Keep the model and its bags' embeddings, and let go of the points.
        return self._adopt(model_file.detached(run.store, model), model)

    def _adopt(self, store: Store, model: Model) -> Self:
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

    def _columns(self, bags: Any, level: float | None = None) -> Table:
        check_is_fitted(self)
        predictor = Predictor(Run(self._store, ThreadExecutor()), self._model, Catalog())
        predictor.check(level, None)
        rows = predictor.new(expand([distinct(bags)]), ReadOptions())
        return self._model.outcomes.columns(rows["scores"], rows["effective"], level)


class DistributionRegressor(RegressorMixin, _KernelEstimator):  # type: ignore[misc]
    """Kernel ridge regression on bags of points.

    Parameters
    ----------
    embedding : ``"auto"``, a name or an `Embedding`
    kernel : ``"auto"``, ``"gaussian"``, ``"laplace"``, ``"matern32"``, ``"matern52"``,
        ``"cauchy"`` or ``"linear"``
    length_scale : ``"auto"``, or the distance between bags that the kernel counts as 1
    ridge : ``"auto"``, or λ in (K + nλI)α = Y − Ȳ
    standardize : z-score the numeric columns, with every bag weighing the same
    fit_intercept : whether Ȳ is the labels' mean, or 0
    random_state : seeds the embedding, and the sample on which ``"auto"`` is decided

    Attributes
    ----------
    kernel_, length_scale_, ridge_ : as resolved
    views_ : the weight of each view in the squared distance
    solver_ : ``iterations``, ``passes``, ``residual`` and ``converged``
    """

    _task = "regress"

    def fit(self, bags: Any, y: Any) -> Self:
        """Fit to `BagArray` or a list of (N_i, d) arrays, and (n,) or (n, T) labels."""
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
        return self._fit(distinct(bags), columns, as_column=labels.shape[1:] == (1,))

    def predict(self, bags: Any) -> Array:
        """(n,) or (n, T) predictions, as `y` was."""
        return self._stacked(self._columns(bags), "")

    def predict_interval(self, bags: Any, level: float = 0.9) -> tuple[Array, Array]:
        """The lower and upper ends of conformal intervals, each shaped like `predict`'s result."""
        columns = self._columns(bags, level)
        return self._stacked(columns, "_lower"), self._stacked(columns, "_upper")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _stacked(self, columns: Table, suffix: str) -> Array:
        names = [target.name + suffix for target in self._model.targets if not target.classes]
        stacked = np.column_stack([columns[name] for name in names])
        return stacked[:, 0] if len(names) == 1 and not self._as_column else stacked


class DistributionClassifier(ClassifierMixin, _KernelEstimator):  # type: ignore[misc]
    """Classification of bags, by regression on one-hot labels with calibrated probabilities.

    It has the parameters and attributes of `DistributionRegressor`, and `classes_`.
    """

    _task = "classify"

    def fit(self, bags: Any, y: Any) -> Self:
        """Fit to `BagArray` or a list of (N_i, d) arrays, and (n,) labels of any type."""
        labels = np.asarray(y)
        if labels.ndim != 1:
            raise InputError(f"y has shape {labels.shape}. Give one class per bag.")
        missing = pd.isna(labels)
        text = np.where(missing, "", as_classes(labels))
        self._fit(distinct(bags), {target_names(y, 1)[0]: text})
        self.classes_ = np.unique(labels)
        return self

    def predict_proba(self, bags: Any) -> Array:
        """The (n, C) probabilities of `classes_`."""
        columns, target = self._columns(bags), self._model.targets[0]
        names = as_classes(self.classes_)
        return np.column_stack([columns[f"{target.name}_p_{name}"] for name in names])

    def predict(self, bags: Any) -> Array:
        """The most probable class of each bag."""
        best = self.predict_proba(bags).argmax(axis=1)
        classes: Array = self.classes_[best]
        return classes

    def _adopt(self, store: Store, model: Model) -> Self:
        if len(model.targets) > 1:
            raise InputError("The model has several targets. Predict them with `distreg predict`.")
        self.classes_ = typed_classes(model.targets[0].classes)
        return super()._adopt(store, model)
