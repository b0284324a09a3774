"""How to fit, and on what: the sections of a config file, and the keywords of `Study.fit`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from distreg_dask.core.embeddings import Embedding, embedding_class
from distreg_dask.errors import InputError, suggestion

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def _plain(value: Any) -> Any:
    """``"auto"`` is None, and a NumPy scalar is a Python one."""
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, str) and value == "auto" else value


def _bytes(value: Any) -> Any:
    if isinstance(value, str):
        value = _size(value)
    if isinstance(value, int | float) and value < 10**6:
        raise ValueError("should be a size with its unit, such as '4GB'")
    return value


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d+)?)\s*([kmgt]?)(i?)b?", text.strip().lower())
    if match is None:
        raise ValueError("should be a size such as '4GB' or '512MiB'")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]])


Auto = BeforeValidator(_plain)
Positive: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
Count: TypeAlias = Annotated[int, Field(ge=1, strict=True)]
Names: TypeAlias = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
]
KernelName: TypeAlias = Literal["gaussian", "laplace", "matern32", "matern52", "cauchy", "linear"]


class Section(BaseModel):
    """Checked settings. None means ``auto``."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    @classmethod
    def of(cls, section: str, values: Mapping[str, Any]) -> Self:
        """Check values, and name the first bad one as ``section.key``."""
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
    """How bags become points of a Hilbert space. `embedding` is None for ``auto``."""

    embedding: Embedding | None = None
    standardize: bool = True
    ignore: Names = ()
    max_points: Count | Literal["auto"] | None = None
    random_state: Annotated[int, Field(ge=0, lt=2**63), Auto] = 0

    @classmethod
    def of(cls, section: str, values: Mapping[str, Any]) -> Self:
        """`name` is a name or an instance, and the keys not listed here are its arguments."""
        own = {key: value for key, value in values.items() if key in cls.model_fields}
        arguments = {key: value for key, value in values.items() if key not in {*own, "name"}}
        known = [key for key in cls.model_fields if key != "embedding"]
        embedding = _build(values.get("name", "auto"), arguments, ["name", *known])
        return super().of(section, {**own, "embedding": embedding})


def _build(name: Any, arguments: Mapping[str, Any], other_keys: list[str]) -> Embedding | None:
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
    """What is fitted to the embedded bags."""

    task: Literal["auto", "regress", "classify"] = "auto"
    target: Names = ()
    range: tuple[float, float] | dict[str, tuple[float, float]] | None = None
    kernel: Annotated[KernelName | None, Auto] = None
    length_scale: Annotated[Annotated[Positive, Field(ge=1e-15, le=1e30)] | None, Auto] = None
    ridge: Annotated[Positive | None, Auto] = None
    fit_intercept: bool = True
    effort: Annotated[Positive, Auto] = 1.0
    solver: Literal["auto", "exact", "landmarks"] = "auto"
    landmarks: Annotated[Count | None, Auto] = None
    precision: Annotated[Literal["float32", "float64"] | None, Auto] = None
    tolerance: Annotated[Annotated[Positive, Field(lt=1)] | None, Auto] = None
    max_iterations: Annotated[Count, Auto] = 1000
    preconditioner_rank: Annotated[Annotated[int, Field(ge=0)] | None, Auto] = None


class ComputeSettings(Section):
    """Where and how the work is done. None of this changes the result."""

    workers: Annotated[Annotated[int, Field(ge=0)] | None, Auto] = None
    scheduler: str | None = None
    memory: Annotated[Count | None, BeforeValidator(_bytes), Auto] = None
    gram: Literal["auto", "memory", "disk", "recompute"] = "auto"
    block_size: Annotated[Count | None, Auto] = None


# Keys that belong to one section, and that people reasonably write in another.
_HOMES = {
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
        """Settings from ``{section: {key: value}}`` mappings, of which later ones win."""
        merged: dict[str, dict[str, Any]] = {name: {} for name in cls.model_fields}
        for layer in layers:
            name = layer.get("embedding", {}).get("name")
            if name is not None and name != merged["embedding"].get("name", name):
                common = EmbeddingSettings.model_fields  # The rest were another embedding's.
                merged["embedding"] = {k: v for k, v in merged["embedding"].items() if k in common}
            for section, values in layer.items():
                if section not in merged:
                    raise InputError(
                        f"There is no section {section!r}. {suggestion(section, merged)}"
                    )
                for key, value in values.items():
                    merged[_HOMES.get(key, section)][key] = value
        return cls(
            embedding=EmbeddingSettings.of("embedding", merged["embedding"]),
            regression=RegressionSettings.of("regression", merged["regression"]),
            compute=ComputeSettings.of("compute", merged["compute"]),
        )

    @classmethod
    def from_keywords(cls, embedding: Any = "auto", **keywords: Any) -> Settings:
        """Settings from flat keywords. One that is no other section's is the embedding's."""
        homes = {
            **dict.fromkeys(RegressionSettings.model_fields, "regression"),
            **dict.fromkeys(ComputeSettings.model_fields, "compute"),
        }
        sections: dict[str, dict[str, Any]] = {"embedding": {"name": embedding}}
        for key, value in keywords.items():
            sections.setdefault(homes.get(key, "embedding"), {})[key] = value
        return cls.from_sections(sections)
