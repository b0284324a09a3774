"""Encoders and geometries as *records*: arrays and JSON. No record holds code or an import path."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.embeddings import (
    BUILT_IN,
    RESERVED,
    Embedding,
    built_in_class,
    stored_class,
)
from distreg_dask.core.embeddings.code_check import Probe, code_digest
from distreg_dask.core.encoder import Encoder, Geometry, LearnedWeights, View
from distreg_dask.core.scaling import Scaling
from distreg_dask.core.subgroups import ObservedMeans
from distreg_dask.core.tails import TailTransform
from distreg_dask.errors import InputError
from distreg_storage import Document

Record: TypeAlias = tuple[dict[str, Array], Document]

# The classes that this process was given, so that an embedding can be tried before it is packaged.
_given_classes: dict[str, type[Embedding]] = {}

# Arguments that built-in embeddings gained after their first release, with their defaults. A record
# omits one that has its default, so that the keys of existing checkpoints stay the same.
_LATER_ARGUMENTS: dict[str, Document] = {"sinkhorn": {"solver": "newton"}}


def nested(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return the arrays under the names ``<prefix>.<name>``."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return the arrays that `nested` put under a prefix, by their own names."""
    start = f"{prefix}."
    return {name[len(start) :]: a for name, a in arrays.items() if name.startswith(start)}


def describe_embedding(embedding: Embedding) -> Record:
    """Return the record of an embedding's name and arguments and, for a user's own, its code.

    From then on this process can restore the embedding by its name.
    """
    origin: Document = {}
    if type(embedding) not in BUILT_IN:
        _require_own_name(type(embedding), embedding.name)
        _given_classes[embedding.name] = type(embedding)
        origin = {"code": code_digest(type(embedding))}
    elif type(embedding) not in RESERVED:
        origin = {"built_in": True}
    arrays, plain, later = {}, {}, _LATER_ARGUMENTS.get(embedding.name, {})
    for key, value in embedding.get_params(deep=False).items():
        value = value.item() if isinstance(value, np.generic) else value
        if not _is_json(value):
            arrays[key] = _numeric(embedding, key, value)
        elif key not in later or value != later[key]:
            plain[key] = value
    return arrays, {"name": embedding.name, "arguments": plain, **origin}


def restore_embedding(arrays: Mapping[str, Array], document: Document) -> Embedding:
    """Rebuild the embedding that `describe_embedding` described, with today's code."""
    name = document["name"]
    if document.get("built_in"):
        kind = built_in_class(name)
    else:
        kind = _given_classes.get(name) or stored_class(name)
    try:
        return kind(**document["arguments"], **arrays)
    except TypeError as error:
        raise InputError(
            f"The embedding {name!r} does not take the arguments that it was fitted with "
            f"({error}). Fit again, or restore that code."
        ) from None


def describe_encoder(encoder: Encoder) -> Record:
    """Return the record of an encoder."""
    arrays: dict[str, Array] = {}
    document: Document = {"views": {}, "max_points": encoder.max_points, "seed": encoder.seed}
    for name, scaling in (("points", encoder.points), ("covariates", encoder.covariates)):
        arrays |= nested(
            name, {"mean": scaling.mean, "shift": scaling.shift, "scale": scaling.scale}
        )
        if scaling.tails:
            arrays |= nested(f"tails.{name}", vars(scaling.tails))
        levels = {column: list(values) for column, values in scaling.levels.items()}
        document[name] = {"numeric": list(scaling.numeric), "levels": levels}
    arrays |= nested("observed", vars(encoder.observed) if encoder.observed else {})
    for name, view in encoder.views.items():
        arguments, about = describe_embedding(view.embedding)
        about.pop("code", None)  # A view keeps the digest of the code that it was fitted with.
        document["views"][name] = about | ({"code": view.code} if view.code else {})
        document["views"][name] |= {"raw": True} if view.raw else {}
        state = {key: _numeric(view.embedding, key, value) for key, value in view.state.items()}
        arrays |= nested(f"arguments.{name}", arguments) | nested(f"state.{name}", state)
        arrays |= nested(f"probe.{name}", vars(view.probe) if view.probe else {})
    return arrays, document


def restore_encoder(arrays: Mapping[str, Array], document: Document) -> Encoder:
    """Rebuild the encoder that `describe_encoder` described."""

    def scaling(name: str) -> Scaling:
        levels = {column: tuple(values) for column, values in document[name]["levels"].items()}
        numeric, stored = tuple(document[name]["numeric"]), under(f"tails.{name}", arrays)
        tails = TailTransform(**stored) if stored else None
        return Scaling(numeric, **under(name, arrays), levels=levels, tails=tails)

    def view(name: str, about: Document) -> View:
        embedding = restore_embedding(under(f"arguments.{name}", arrays), about)
        state, probe = under(f"state.{name}", arrays), under(f"probe.{name}", arrays)
        checks = about.get("code"), Probe(**probe) if probe else None
        return View(embedding, state, *checks, raw=about.get("raw", False))

    views = {name: view(name, about) for name, about in document["views"].items()}
    observed = ObservedMeans(**stored) if (stored := under("observed", arrays)) else None
    return Encoder(
        scaling("points"),
        scaling("covariates"),
        views,
        document["max_points"],
        document["seed"],
        observed,
    )


def describe_space(encoder: Encoder, geometry: Geometry) -> Record:
    """Return the record of an encoder and of the geometry over its views."""
    arrays, document = describe_encoder(encoder)
    arrays |= nested("centre", geometry.centres)
    document["weights"] = dict(geometry.weights)
    if learned := geometry.learned:
        arrays |= nested("scale", learned.scales)
        document["learned"] = {"columns": dict(learned.columns), "optimism": learned.optimism}
    return arrays, document


def restore_space(arrays: Mapping[str, Array], document: Document) -> tuple[Encoder, Geometry]:
    """Rebuild the encoder and the geometry that `describe_space` described."""
    about = document.get("learned")
    learned = LearnedWeights(under("scale", arrays), **about) if about else None
    geometry = Geometry(document["weights"], under("centre", arrays), learned)
    return restore_encoder(arrays, document), geometry


def _require_own_name(kind: type, name: str) -> None:
    """Refuse a class that a record, which holds only its name, would bring back as another."""
    relatives = [base for base in kind.__mro__[1:] if hasattr(base, "transform")]
    for other in (*RESERVED, *relatives):
        if other is not kind and getattr(other, "name", None) == name:
            raise InputError(
                f"The embedding {kind.__name__} has the name {name!r}, which belongs to "
                f"{other.__name__}, so a saved model would load as that class. Give it a name of "
                f"its own, with a line such as name = 'my-{name}' in the class."
            )


def _is_json(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_json, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


def _numeric(embedding: Embedding, key: str, value: Any) -> Array:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or not key.isidentifier():
        raise InputError(
            f"The embedding {embedding.name!r} has {key!r} = {value!r:.60}, which cannot be "
            "stored. Its arguments and state must be JSON values or numeric arrays, with plain "
            "names."
        )
    return array
