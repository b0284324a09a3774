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
    by: tuple[str, ...] = ()
    output: str | None = None
    keep_table: bool = True
    per_group: bool = False
    additive: bool = False

    @classmethod
    def of(
        cls,
        files: Sequence[Any],
        unlabelled: bool = False,
        interval: float | None = None,
        by: str | Sequence[str] | None = None,
        output: PathOrUrl | None = None,
        keep_table: bool = True,
        per_group: bool = False,
        additive: bool = False,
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
        columns = tuple(dict.fromkeys(flatten([by])))
        if per_group and columns:
            raise InputError("--per-group joins bags, and --by splits them. Give one of them.")
        if additive and not columns:
            raise InputError("--additive predicts subgroups. Name their column with --by.")
        if output is not None:
            output_kind(output := os.fspath(output))
        asked = (unlabelled, interval, columns, output, keep_table, per_group, additive)
        (request := cls(sources, reading, *asked)).refuse_to_overwrite(output)
        return request

    def refuse_to_overwrite(self, output: str | None) -> None:
        """Refuse an `output` that is one of the inputs, or a folder that holds one."""
        names, targets = [source.name for source in self.sources], self.reading.targets
        if isinstance(targets, str | os.PathLike):
            names.append(full_name(os.fspath(targets)))
        if output is not None and any(f"{n}/".startswith(f"{full_name(output)}/") for n in names):
            raise InputError(
                f"{without_secrets(output)} is one of the files to predict, or holds one. Give "
                "the output another name."
            )
