"""scikit-learn estimators. They run a study's pipeline, on a store in memory."""

from __future__ import annotations

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import Bags
from distreg_dask.core.embeddings import embedding_class
from distreg_dask.core.labels import as_text, is_given
from distreg_dask.core.table import Table
from distreg_dask.errors import DistregWarning, InputError, counted
from distreg_dask.output import Location, replacing
from distreg_dask.pipeline import catalog as catalogs
from distreg_dask.pipeline import fields, ingest, model_file
from distreg_dask.pipeline import model as models
from distreg_dask.pipeline.catalog import Catalog
from distreg_dask.pipeline.executor import InProcess
from distreg_dask.pipeline.fit import fit, settings_of
from distreg_dask.pipeline.model import Model
from distreg_dask.pipeline.predict import Predictor
from distreg_dask.pipeline.run import Run
from distreg_dask.prediction import opened
from distreg_dask.readers import ReadOptions, as_bags, expand
from distreg_dask.settings import Settings
from distreg_storage import MemoryStore, Store


def distinct(data: Any) -> Bags:
    """Bags with distinct ids. Resampling repeats them, and then they go by position."""
    bags = as_bags(data)
    if len(set(bags.ids)) == len(bags):
        return bags
    return replace(bags, ids=np.arange(len(bags)).astype(str).astype(object))


def in_memory(bags: Bags) -> tuple[Run, Catalog]:
    """A run on a new study in memory that holds these bags, in order."""
    run = Run(MemoryStore(), InProcess())
    ingest.add(run, expand([bags]), ReadOptions())
    return run, catalogs.load(run.store)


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

    def save(self, path: Location) -> None:
        """Write the same model file as ``distreg export``."""
        check_is_fitted(self)
        with replacing(path) as file:
            model_file.write(Run(self._store, InProcess()), self._model, Catalog(), file)

    @classmethod
    def load(cls, path: Location) -> Self:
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

    def _fit(self, bags: Bags, columns: dict[str, Array]) -> Self:
        parameters = {**self.get_params(deep=False), "random_state": seed_of(self.random_state)}
        settings = Settings.from_keywords(**parameters, task=self._task)
        for name, column in columns.items():
            if len(column) != len(bags):
                raise InputError(
                    f"There are {counted(len(bags), 'bag')} but {counted(len(column), 'label')}."
                )
            bad = ~is_given(column) if column.dtype == object else ~np.isfinite(column)
            if bad.any():
                raise InputError(
                    f"{name} is missing or not finite for bag {bags.ids[bad][0]!r}. Give it a "
                    "value, or leave the bag out."
                )
        _warn_of_leaks(bags, columns)
        run, catalog = in_memory(bags)
        roles = catalog.roles
        taken = {roles.bag, roles.weight, *roles.features, *roles.covariates}
        while not taken.isdisjoint(columns):  # Coordinates are often called x and y, too.
            columns = {f"{name}_": column for name, column in columns.items()}
        kinds = {
            name: "text" if column.dtype == object else "number" for name, column in columns.items()
        }
        schema = replace(
            catalog.roles, targets=tuple(columns), kinds={**catalog.roles.kinds, **kinds}
        )
        catalogs.commit(
            run.store,
            fields.assign(replace(catalog, schema=schema), bags.ids, columns, erase=True),
            {},
        )
        fit(run, settings)
        model = models.load(run.store)
        # Keep the model and its bags' embeddings, and let go of the points.
        return self._adopt(model_file.detached(run.store, model), model)

    def _adopt(self, store: Store, model: Model) -> Self:
        self._store, self._model = store, model
        summary = models.summary(store, model.number)
        self.kernel_ = model.kernel.name
        self.length_scale_ = model.kernel.length_scale
        self.ridge_ = summary["settings"]["ridge"]
        self.views_ = model.space.weights()
        self.solver_ = summary["solver"]
        self.n_features_in_ = len(model.schema.features)
        return self

    def _columns(self, bags: Any, level: float | None = None) -> Table:
        check_is_fitted(self)
        predictor = Predictor(Run(self._store, InProcess()), self._model, Catalog())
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
    _flat = True

    def fit(self, bags: Any, y: Any) -> Self:
        """Fit to `Bags` or a list of (N_i, d) arrays, and (n,) or (n, T) labels."""
        try:
            labels = np.asarray(y, np.float64)
        except (TypeError, ValueError):
            raise InputError(
                "y must hold numbers. For classes, use DistributionClassifier."
            ) from None
        if labels.ndim not in (1, 2) or not labels.size:
            raise InputError(f"y has shape {labels.shape}. Give (bags,) or (bags, targets).")
        self._flat = labels.ndim == 1
        matrix = labels.reshape(len(labels), -1)
        return self._fit(
            distinct(bags), dict(zip(_names(y, matrix.shape[1]), matrix.T, strict=True))
        )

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
        return stacked[:, 0] if self._flat and len(names) == 1 else stacked


class DistributionClassifier(ClassifierMixin, _KernelEstimator):  # type: ignore[misc]
    """Classification of bags, by regression on one-hot labels with calibrated probabilities.

    It has the parameters and attributes of `DistributionRegressor`, and `classes_`.
    """

    _task = "classify"

    def fit(self, bags: Any, y: Any) -> Self:
        """Fit to `Bags` or a list of (N_i, d) arrays, and (n,) labels of any type."""
        labels = np.asarray(y)
        if labels.ndim != 1:
            raise InputError(f"y has shape {labels.shape}. Give one class per bag.")
        missing = pd.isna(labels)
        text = np.where(missing, "", _as_classes(labels))
        self._fit(distinct(bags), {_names(y, 1)[0]: text})
        self.classes_ = np.unique(labels)
        return self

    def predict_proba(self, bags: Any) -> Array:
        """The (n, C) probabilities of `classes_`."""
        columns, target = self._columns(bags), self._model.targets[0]
        names = _as_classes(self.classes_)
        return np.column_stack([columns[f"{target.name}_p_{name}"] for name in names])

    def predict(self, bags: Any) -> Array:
        """The most probable class of each bag."""
        best = self.predict_proba(bags).argmax(axis=1)
        classes: Array = self.classes_[best]
        return classes

    def _adopt(self, store: Store, model: Model) -> Self:
        if len(model.targets) > 1:
            raise InputError("The model has several targets. Predict them with `distreg predict`.")
        self.classes_ = _typed(model.targets[0].classes)
        return super()._adopt(store, model)


def _warn_of_leaks(bags: Bags, labels: dict[str, Array]) -> None:
    """A long table often still holds its labels when it is made into bags."""
    firsts = bags.offsets[:-1]
    columns = dict(zip(bags.columns, bags.points[firsts].T, strict=False))
    columns |= {name: text.levels[text.codes[firsts]] for name, text in bags.categories.items()}
    for name, column in columns.items():
        for values in labels.values():
            mine = as_text(column) if values.dtype == object else column
            if (
                len(bags.points) > len(bags) > 2
                and np.array_equal(mine, values)
                and len(set(values)) > 1
            ):
                warnings.warn(
                    f"The feature {name!r} equals the labels, so the model will only copy it. "
                    f"Leave it out, as with Bags.from_frame(..., ignore={name!r}).",
                    DistregWarning,
                    stacklevel=4,
                )


def _names(y: Any, count: int) -> list[str]:
    """The labels' own names, if they have distinct ones."""
    names = list(getattr(y, "columns", [getattr(y, "name", None)]))
    if len(set(names)) == count and all(isinstance(name, str) and name for name in names):
        return names
    return ["y"] if count == 1 else [f"y{index + 1}" for index in range(count)]


def _as_classes(labels: Array) -> Array:
    return (
        as_text(labels.astype(float))
        if labels.dtype.kind == "f"
        else labels.astype(str).astype(object)
    )


def _typed(classes: tuple[str, ...]) -> Array:
    """Stored classes, which are text, as the numbers or booleans that they spell exactly."""
    text = np.array(classes, object)
    if classes == ("False", "True"):
        return np.array([False, True])
    for kind in (np.int64, np.float64):
        with suppress(ValueError, OverflowError):
            if (_as_classes(typed := text.astype(kind)) == text).all():
                return np.sort(typed)
    return text
