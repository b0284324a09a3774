"""Encoders and geometries as JSON and arrays. Nothing stored is code, or a path to code."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.embeddings import Embedding, embedding_class
from distreg_dask.core.encoder import Encoder, Geometry, View
from distreg_dask.core.scaling import Scaling
from distreg_dask.errors import InputError
from distreg_storage import Document

Record: TypeAlias = tuple[dict[str, Array], Document]

# Classes that this process was handed, so that an embedding can be tried before it is packaged.
_handed: dict[str, type[Embedding]] = {}


def nested(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Arrays under the names ``<prefix>.<name>``."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The inverse of `nested`."""
    start = f"{prefix}."
    return {name[len(start) :]: a for name, a in arrays.items() if name.startswith(start)}


def describe_embedding(embedding: Embedding) -> Record:
    """An embedding's name and arguments."""
    _handed[embedding.name] = type(embedding)
    arrays, plain = {}, {}
    for key, value in embedding.get_params(deep=False).items():
        value = value.item() if isinstance(value, np.generic) else value
        if _is_json(value):
            plain[key] = value
        else:
            arrays[key] = _numbers(embedding, key, value)
    return arrays, {"name": embedding.name, "arguments": plain}


def describe_encoder(encoder: Encoder) -> Record:
    """The record of an encoder."""
    arrays: dict[str, Array] = {}
    document: Document = {"views": {}, "max_points": encoder.max_points, "seed": encoder.seed}
    for name, scaling in (("points", encoder.points), ("covariates", encoder.covariates)):
        arrays |= nested(
            name, {"mean": scaling.mean, "shift": scaling.shift, "scale": scaling.scale}
        )
        levels = {column: list(values) for column, values in scaling.levels.items()}
        document[name] = {"numeric": list(scaling.numeric), "levels": levels}
    for view_name, view in encoder.views.items():
        arguments, document["views"][view_name] = describe_embedding(view.embedding)
        state = {key: _numbers(view.embedding, key, value) for key, value in view.state.items()}
        arrays |= nested(f"arguments.{view_name}", arguments) | nested(f"state.{view_name}", state)
    return arrays, document


def restore_encoder(arrays: Mapping[str, Array], document: Document) -> Encoder:
    """The inverse of `describe_encoder`."""

    def scaling(name: str) -> Scaling:
        levels = {column: tuple(values) for column, values in document[name]["levels"].items()}
        return Scaling(tuple(document[name]["numeric"]), **under(name, arrays), levels=levels)

    def view(view_name: str, about: Document) -> View:
        kind = _handed.get(about["name"]) or embedding_class(about["name"])
        embedding = kind(**about["arguments"], **under(f"arguments.{view_name}", arrays))
        return View(embedding, under(f"state.{view_name}", arrays))

    views = {view_name: view(view_name, about) for view_name, about in document["views"].items()}
    return Encoder(
        scaling("points"), scaling("covariates"), views, document["max_points"], document["seed"]
    )


def describe_space(encoder: Encoder, geometry: Geometry) -> Record:
    """The record of an encoder and of the geometry over its views."""
    arrays, document = describe_encoder(encoder)
    return arrays | nested("centre", geometry.centres), {
        **document,
        "weights": dict(geometry.weights),
    }


def restore_space(arrays: Mapping[str, Array], document: Document) -> tuple[Encoder, Geometry]:
    """The inverse of `describe_space`."""
    return restore_encoder(arrays, document), Geometry(document["weights"], under("centre", arrays))


def _is_json(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_json, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


def _numbers(embedding: Embedding, key: str, value: Any) -> Array:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or not key.isidentifier():
        raise InputError(
            f"The embedding {embedding.name!r} has {key!r} = {value!r:.60}, which cannot be "
            "stored. Its arguments and state must be JSON values or numeric arrays, with plain "
            "names."
        )
    return array
