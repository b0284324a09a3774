"""The validated settings of a fit: the sections of a config file, and `Study.fit`'s keywords."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import timedelta
from numbers import Real
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from distreg_dask.core.durations import parse_duration
from distreg_dask.core.embeddings import Embedding, embedding_class
from distreg_dask.errors import InputError, suggestion

_UNIT_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def _normalise(value: Any) -> Any:
    """Convert ``"auto"`` to None, and a NumPy scalar to a Python one."""
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, str) and value == "auto" else value


def _check_class_weights(value: Any) -> Any:
    """Require positive weights, and spell classes of numbers or booleans as a study does."""
    if not isinstance(value, Mapping):
        return value
    if not all(
        isinstance(weight, Real) and 0 < float(weight) < np.inf for weight in value.values()
    ):
        raise ValueError("should give each class a weight above 0")
    return {
        str(key).removesuffix(".0") if isinstance(key, float) else str(key): weight
        for key, weight in value.items()
    }


def _check_memory(value: Any) -> Any:
    """Convert a size to bytes. A number below a megabyte has most likely lost its unit."""
    if isinstance(value, str):
        value = _parse_size(value)
    if isinstance(value, int | float) and value < 10**6:
        raise ValueError("should be a size with its unit, such as '4GB'")
    return value


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d+)?)\s*([kmgt]?)(i?)b?", text.strip().lower())
    if match is None:
        raise ValueError("should be a size such as '4GB' or '512MiB'")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNIT_POWERS[match[2]])


Auto = BeforeValidator(_normalise)
Duration: TypeAlias = Annotated[timedelta, BeforeValidator(parse_duration)]
Positive: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
Count: TypeAlias = Annotated[int, Field(ge=1, strict=True)]
Names: TypeAlias = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
]
KernelName: TypeAlias = Literal["gaussian", "laplace", "matern32", "matern52", "cauchy", "linear"]

TargetTransform: TypeAlias = Literal["none", "log", "log1p", "sqrt", "arcsinh"]


class Section(BaseModel):
    """The base of a config section: immutable, validated settings, in which None means ``auto``."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    @classmethod
    def of(cls, section: str, values: Mapping[str, Any]) -> Self:
        """Validate `values`, and raise an `InputError` that names a bad one as ``section.key``."""
        for key in values:
            if key not in cls.model_fields:
                advice = suggestion(key, cls.model_fields)
                raise InputError(f"There is no setting {section}.{key}. {advice}")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            key = str(fault["loc"][0])
            rule = re.sub(r"^(Input|Value error,) ", "", fault["msg"])
            field = cls.model_fields[key]
            if field.default is None and Auto in field.metadata:
                rule += ", or 'auto'"
            raise InputError(f"{section}.{key} is {values[key]!r:.80}, but {rule}.") from None


class EmbeddingSettings(Section):
    """The ``[embedding]`` section: how bags are embedded. `embedding` is None for ``auto``."""

    embedding: Embedding | None = None
    standardize: bool = True
    ignore: Names = ()
    max_points: Count | Literal["auto"] | None = None
    random_state: Annotated[int, Field(ge=0, lt=2**63), Auto] = 0

    @classmethod
    def of(cls, section: str, values: Mapping[str, Any]) -> Self:
        """Validate `values`, and build the embedding that they describe.

        ``values["name"]`` is an embedding or its name. Any key that is not a field of this class is
        an argument of that embedding.
        """
        own = {key: value for key, value in values.items() if key in cls.model_fields}
        arguments = {key: value for key, value in values.items() if key not in {*own, "name"}}
        known = [key for key in cls.model_fields if key != "embedding"]
        embedding = _build_embedding(values.get("name", "auto"), arguments, ["name", *known])
        own.pop("embedding", None)
        return super().of(section, own | ({"embedding": embedding} if "name" in values else {}))


def _build_embedding(
    name: Any, arguments: Mapping[str, Any], other_keys: list[str]
) -> Embedding | None:
    """Return a new embedding with `arguments` applied to it, or None if `name` is ``"auto"``.

    `name` may also be an embedding, which is copied. `other_keys` are suggested for a misspelt key.
    """
    if isinstance(name, str) and name == "auto":
        for key in arguments:
            raise InputError(
                f"There is no setting embedding.{key} while the embedding is 'auto'. If it is an "
                f"embedding's own, name that embedding. {suggestion(key, other_keys)}"
            )
        return None
    embedding = embedding_class(name)() if isinstance(name, str) else name
    if not isinstance(embedding, Embedding) or isinstance(embedding, type):
        raise InputError(
            f"The embedding is {name!r:.80}, but should be a name such as 'sliced', or an object "
            "with name, get_params, fit and transform, such as SlicedWasserstein()."
        )
    defaults = embedding.get_params(deep=False)
    for key in arguments:
        if key not in defaults:
            advice = suggestion(key, [*defaults, *other_keys])
            raise InputError(
                f"There is no setting embedding.{key} for {embedding.name!r}. {advice}"
            )
    return type(embedding)(**{**defaults, **arguments})


class RegressionSettings(Section):
    """The ``[regression]`` section: the model of the embedded bags, and its solver."""

    task: Literal["auto", "regress", "classify"] = "auto"
    target: Names = ()
    range: tuple[float, float] | dict[str, tuple[float, float]] | None = None
    target_transform: TargetTransform | dict[str, TargetTransform] | None = None
    class_weight: Annotated[
        Literal["balanced"] | dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]] | None,
        BeforeValidator(_check_class_weights),
    ] = None
    kernel: Annotated[KernelName | None, Auto] = None
    length_scale: Annotated[Annotated[Positive, Field(ge=1e-15, le=1e30)] | None, Auto] = None
    ridge: Annotated[Positive | None, Auto] = None
    fit_intercept: bool = True
    effort: Annotated[Positive, Auto] = 1.0
    solver: Literal["auto", "exact", "landmarks", "local"] = "auto"
    landmarks: Annotated[Count | None, Auto] = None
    precision: Annotated[Literal["float32", "float64"] | None, Auto] = None
    tolerance: Annotated[Annotated[Positive, Field(lt=1)] | None, Auto] = None
    max_iterations: Annotated[Count, Auto] = 1000
    preconditioner_rank: Annotated[Annotated[int, Field(ge=0)] | None, Auto] = None
    # This says when to choose and not what, so no fingerprint and no model's entry holds it.
    retune: Duration | None = Field(default=None, exclude=True)


class ComputeSettings(Section):
    """The ``[compute]`` section: where and how the work is done. It does not change the result."""

    workers: Annotated[Annotated[int, Field(ge=0)] | None, Auto] = None
    scheduler: str | None = None
    memory: Annotated[Count | None, BeforeValidator(_check_memory), Auto] = None
    dashboard: bool = False
    gram: Literal["auto", "memory", "disk", "recompute"] = "auto"
    block_size: Annotated[Count | None, Auto] = None


# These keys are accepted in any section, since it is easy to expect them in another one.
_SECTION_OF_SHARED_KEY = {
    "standardize": "embedding",
    "random_state": "embedding",
    "gram": "compute",
    "block_size": "compute",
}


class Settings(Section):
    """Everything that a fit depends on, other than the data."""

    embedding: EmbeddingSettings = EmbeddingSettings()
    regression: RegressionSettings = RegressionSettings()
    compute: ComputeSettings = ComputeSettings()

    @classmethod
    def from_sections(cls, *layers: Mapping[str, Mapping[str, Any]]) -> Settings:
        """Merge ``{section: {key: value}}`` mappings, with later ones overriding earlier ones."""
        merged: dict[str, dict[str, Any]] = {name: {} for name in cls.model_fields}
        for layer in layers:
            name = layer.get("embedding", {}).get("name")
            earlier = merged["embedding"].get("name", name)
            if isinstance(name, str) and name == getattr(earlier, "name", None):
                # Naming the same embedding again keeps the arguments of the earlier object.
                layer = {**layer, "embedding": {**layer["embedding"], "name": earlier}}
            elif name is not None and name != earlier:
                # This layer names another embedding, so the earlier one's arguments are dropped.
                common = EmbeddingSettings.model_fields
                merged["embedding"] = {k: v for k, v in merged["embedding"].items() if k in common}
            for section, values in layer.items():
                if section not in merged:
                    raise InputError(
                        f"There is no section {section!r}. {suggestion(section, merged)}"
                    )
                for key, value in values.items():
                    merged[_SECTION_OF_SHARED_KEY.get(key, section)][key] = value
        return cls(
            embedding=EmbeddingSettings.of("embedding", merged["embedding"]),
            regression=RegressionSettings.of("regression", merged["regression"]),
            compute=ComputeSettings.of("compute", merged["compute"]),
        )

    @classmethod
    def from_keywords(cls, embedding: Any = "auto", **keywords: Any) -> Settings:
        """Sort flat keywords into sections. Any that no section has is the embedding's argument."""
        return cls.from_sections(sections_of({"name": embedding, **keywords}))

    def given(self) -> dict[str, dict[str, Any]]:
        """Return the settings that were given, in the form that `from_sections` takes."""
        sections = {
            name: {key: getattr(section, key) for key in section.model_fields_set}
            for name, section in self
        }
        if "embedding" in sections["embedding"]:
            sections["embedding"]["name"] = sections["embedding"].pop("embedding") or "auto"
        return sections


def sections_of(keywords: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Sort flat keywords into sections. Any that no other section has goes to ``embedding``."""
    section_of = {
        **dict.fromkeys(RegressionSettings.model_fields, "regression"),
        **dict.fromkeys(ComputeSettings.model_fields, "compute"),
    }
    sections: dict[str, dict[str, Any]] = {}
    for key, value in keywords.items():
        sections.setdefault(section_of.get(key, "embedding"), {})[key] = value
    return sections
