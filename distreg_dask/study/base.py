"""What the parts of `Study` share: its workspace, and the reading of settings."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from distreg_dask.artifacts import models
from distreg_dask.errors import InputError
from distreg_dask.pipeline.predict.resident import ResidentModel
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.settings import Settings, sections_of
from distreg_dask.workspace import Workspace

if TYPE_CHECKING:
    pass


class _Default(str):
    """A default that can be told from the same text when a caller gives it."""


AUTO = _Default("auto")


class StudyBase:
    """The state of a `Study`, which its constructor sets."""

    _workspace: Workspace
    _resident: ResidentModel


def load_model(run: Run, number: int | None) -> models.Model:
    """Load the model of some number, or the one in service."""
    return with_recovery(run, partial(models.load, run.store, number))


def make_settings(embedding: Any, keywords: Mapping[str, Any]) -> Settings:
    """Check the arguments that `fit`, `plan`, `evaluate` and `advise` share."""
    return Settings.from_sections(given_settings(embedding, keywords))


def given_settings(embedding: Any, keywords: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return, by section, the settings that a caller has given."""
    if isinstance(embedding, Settings) and not keywords:
        return embedding.given()
    for key in keywords.keys() & {"workers", "scheduler", "memory", "dashboard"}:
        raise InputError(f"{key} belongs to the study, not to one fit: give it to Study(...).")
    return sections_of(keywords if embedding is AUTO else {"name": embedding, **keywords})
