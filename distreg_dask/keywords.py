"""The keyword arguments that several public methods share, written out once.

A method declares ``**options: Unpack[ReadKeywords]`` or ``**settings: Unpack[FitKeywords]``, which
editors and type checkers expand. Its decorator lists the same keywords in its signature at run
time, for `help`, Jupyter and `inspect.signature`. The values are checked by `ReadOptions` and
`Settings`, so a misspelt keyword is an `InputError` that suggests the nearest one.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from datetime import timedelta
from inspect import Parameter
from typing import Any, Literal, TypedDict, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from distreg_dask.readers import ReadOptions
from distreg_dask.settings import (
    ComputeSettings,
    EmbeddingSettings,
    KernelName,
    RegressionSettings,
    TargetTransform,
)

Method = TypeVar("Method", bound=Callable[..., Any])


class FrameKeywords(TypedDict, total=False):
    """The fields of `ReadOptions` other than the two that `Bags.from_frame` takes by position."""

    bag_from: Literal["file", "folder", "path"] | None
    target: str | Sequence[str]
    covariate: str | Sequence[str]
    targets: Any
    targets_id: str | Sequence[str] | None
    unmatched: Literal["error", "skip"]
    aggregate: Literal["mean"] | None
    features: str | Sequence[str]
    ignore: str | Sequence[str]
    categorical: str | Sequence[str]
    missing: Literal["error", "drop", "impute"] | None
    missing_code: float | str | Sequence[float | str]
    transform: str | Sequence[str]
    no_header: bool
    delimiter: str | None
    decimal: Literal[".", ","] | None
    encoding: str | None
    skip_rows: int | None
    sheet: str | None
    targets_sheet: str | None
    points: str | None
    offsets: str | None
    ids: str | None
    obsm: str | None
    layer: str | None
    group: str | None
    bag_weight: str | None
    time: str | None
    window: str | timedelta | None
    time_zone: str | None
    time_format: str | None
    close_after: str | timedelta | None
    where: str | None
    min_points: int | None
    compensate: bool
    channels: Literal["marker", "detector"] | None


class ReadKeywords(FrameKeywords, total=False):
    """The fields of `ReadOptions`."""

    bag: str | Sequence[str] | None
    weight: str | None


class EncoderKeywords(TypedDict, total=False):
    """The keys of ``[embedding]`` that every embedding has."""

    standardize: bool
    ignore: str | Sequence[str]
    max_points: int | Literal["auto"] | None
    random_state: int


class SettingKeywords(EncoderKeywords, total=False):
    """The settings of one fit: the keys of ``[embedding]``, ``[regression]`` and ``[compute]``."""

    task: Literal["auto", "regress", "classify"]
    target: str | Sequence[str]
    range: Sequence[float] | Mapping[str, Sequence[float]] | None
    target_transform: TargetTransform | Mapping[str, TargetTransform] | None
    class_weight: Literal["balanced"] | Mapping[Any, float] | None
    kernel: KernelName | Literal["auto"] | None
    length_scale: float | Literal["auto"] | None
    ridge: float | Literal["auto"] | None
    fit_intercept: bool
    effort: float
    solver: Literal["auto", "exact", "landmarks", "local"]
    landmarks: int | Literal["auto"] | None
    precision: Literal["auto", "float32", "float64"] | None
    tolerance: float | Literal["auto"] | None
    max_iterations: int
    preconditioner_rank: int | Literal["auto"] | None
    gram: Literal["auto", "memory", "disk", "recompute"]
    block_size: int | Literal["auto"] | None


class EmbedKeywords(EncoderKeywords, total=False):
    """Those keys, and the built-in embeddings' arguments, so that type checkers accept them."""

    n_directions: int | Literal["auto"]
    n_quantiles: int
    directions: ArrayLike | None
    levels: ArrayLike | None
    bandwidth: float | Literal["auto"]
    n_features: int
    epsilon: float | Literal["auto"]
    reference: str | ArrayLike
    n_reference: int
    reference_weights: ArrayLike | None
    n_components: int | None
    covariates: bool


class FitKeywords(SettingKeywords, EmbedKeywords, total=False):
    """The settings, and the built-in embeddings' arguments."""


def flatten(items: Iterable[Any]) -> list[Any]:
    """Flatten arguments that may be given one by one or as a list, and drop any None."""
    lists = (
        item if isinstance(item, list | tuple | set | np.ndarray) else [item] for item in items
    )
    return [entry for entries in lists for entry in entries if entry is not None]


def lists_read_options(method: Method) -> Method:
    """Show the fields of `ReadOptions` in a method's signature, in place of its ``**options``."""
    types = ReadKeywords.__annotations__
    keywords = [
        _keyword(field.name, field.default, types[field.name]) for field in fields(ReadOptions)
    ]
    return _replace_var_keyword(method, keywords)


def lists_settings(method: Method) -> Method:
    """Show each setting and ``**embedding_arguments`` in a signature, for its ``**settings``."""
    return _list_settings(method, SettingKeywords.__annotations__)


def lists_embedding_settings(method: Method) -> Method:
    """Do as `lists_settings` does, with only the settings of ``[embedding]``."""
    return _list_settings(method, EncoderKeywords.__annotations__)


def _list_settings(method: Method, annotations: Mapping[str, Any]) -> Method:
    defaults = {
        name: field.default
        for section in (EmbeddingSettings, RegressionSettings, ComputeSettings)
        for name, field in section.model_fields.items()
    }
    keywords = [
        _keyword(name, defaults[name], annotation) for name, annotation in annotations.items()
    ]
    rest = Parameter("embedding_arguments", Parameter.VAR_KEYWORD, annotation=Any)
    return _replace_var_keyword(method, [*keywords, rest])


def _keyword(name: str, default: Any, annotation: Any) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _replace_var_keyword(method: Method, parameters: list[Parameter]) -> Method:
    """Change the signature that a method reports. How it is called stays the same."""
    signature = inspect.signature(method)
    own = {n: p for n, p in signature.parameters.items() if p.kind is not Parameter.VAR_KEYWORD}
    added = [parameter for parameter in parameters if parameter.name not in own]
    vars(method)["__signature__"] = signature.replace(parameters=[*own.values(), *added])
    return method
