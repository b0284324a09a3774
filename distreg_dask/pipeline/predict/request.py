"""What a caller asks `predict` for, checked before any work is done."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from distreg_dask.errors import InputError, without_secrets
from distreg_dask.keywords import flatten
from distreg_dask.output import PathOrUrl, output_kind
from distreg_dask.pipeline.outputs import full_name
from distreg_dask.readers import ReadOptions, Source, expand


@dataclass(frozen=True)
class PredictRequest:
    """The arguments of `Study.predict`. With no `sources`, the study's own bags are meant.

    Attributes
    ----------
    keep_table : whether the driver collects the predictions, besides any `output`
    """

    sources: Sequence[Source] = ()
    reading: ReadOptions = field(default_factory=ReadOptions)
    unlabelled: bool = False
    interval: float | None = None
    by: str | None = None
    output: str | None = None
    keep_table: bool = True
    per_group: bool = False

    @classmethod
    def of(
        cls,
        files: Sequence[Any],
        unlabelled: bool = False,
        interval: float | None = None,
        by: str | None = None,
        output: PathOrUrl | None = None,
        keep_table: bool = True,
        per_group: bool = False,
        **options: Any,
    ) -> PredictRequest:
        """List the files, and refuse arguments that conflict."""
        sources, reading = expand(flatten(files)), ReadOptions.of(**options)
        if sources and unlabelled:
            raise InputError("--unlabelled picks among the study's own bags. Give it no files.")
        if not sources and (reading.where or reading.min_points):
            raise InputError(
                "--where and --min-points say how files are read, and the study's own bags are "
                "predicted as they are. Give the files to predict."
            )
        if per_group and by is not None:
            raise InputError("--per-group joins bags, and --by splits them. Give one of them.")
        if output is not None:
            output_kind(output := os.fspath(output))
            names, place = [source.name for source in sources], f"{full_name(output)}/"
            if isinstance(reading.targets, str | os.PathLike):
                names.append(full_name(os.fspath(reading.targets)))
            if any(f"{name}/".startswith(place) for name in names):
                raise InputError(
                    f"{without_secrets(output)} is one of the files to predict, or holds one. Give "
                    "the output another name."
                )
        return cls(sources, reading, unlabelled, interval, by, output, keep_table, per_group)
