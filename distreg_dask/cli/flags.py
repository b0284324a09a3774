"""Groups of flags that several commands share."""

import os
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from distreg_dask.errors import InputError
from distreg_dask.readers.options import ReadOptions

if TYPE_CHECKING:
    from distreg_dask.config import Config
    from distreg_dask.settings import Settings
    from distreg_dask.study import Study

JsonFlag = Annotated[bool, Parameter(help="Print the result as JSON.")]
OutputFlag = Annotated[str, Parameter(name=["--output", "-o"], metavar="PATH")]
ReadingFlags = Annotated[ReadOptions, Parameter(name="*", group="Reading")]


@Parameter(name="*", group="Computing")
@dataclass(frozen=True)
class ComputeFlags:
    """The flags that say where the work is done.

    Attributes
    ----------
    workers : int, optional
        Start a local Dask cluster of this many processes; 0 works in this process. By default,
        only large jobs start a cluster.
    scheduler : str, optional
        Use the Dask cluster at this address.
    memory : str, optional
        The memory of each worker, such as 4GB.
    dashboard : bool
        Print a link to Dask's dashboard. A local cluster serves it on loopback.
    """

    workers: int | None = None
    scheduler: str | None = None
    memory: str | None = None
    dashboard: bool = False

    def open_study(self, location: str) -> "Study":
        """Open the study at `location` with these flags, showing progress on stderr."""
        from distreg_dask.study import Study

        return Study(location, **vars(self), progress=True)


@dataclass(frozen=True)
class EmbeddingFlags:
    """The flags that say how bags are embedded.

    Attributes
    ----------
    config : str, optional
        A TOML file of settings. Flags override it.
    embedding : str, optional
        auto (the default), sliced, sliced-w1, marginal, sinkhorn, mean, exact, or a plug-in's name.
    ignore : tuple of str
        Leave out the features and covariates that match this pattern.
    set : tuple of str
        Set any key of a config file, as SECTION.KEY=VALUE. Repeat the flag for several.
    """

    config: str | None = None
    embedding: str | None = None
    ignore: tuple[str, ...] = ()
    set: tuple[str, ...] = ()


@Parameter(name="*", group="Model")
@dataclass(frozen=True)
class ModelFlags(EmbeddingFlags):
    """The flags that say what model to fit.

    Attributes
    ----------
    kernel : str, optional
        The kernel between bags: auto, gaussian, laplace, matern32, matern52, cauchy or linear.
    length_scale : str, optional
        The distance between bags that the kernel counts as 1, or auto.
    ridge : str, optional
        The penalty λ in (K + nλI)α = Y − Ȳ, or auto.
    task : {"regress", "classify"}, optional
        By default, text targets are classes and numbers are not.
    target : tuple of str
        Fit only this one of the study's targets. Repeat the flag for several.
    target_transform : {"none", "log", "log1p", "sqrt", "arcsinh"}, optional
        Fit this function of each numeric target. Predictions are in the target's own units.
    class_weight : {"balanced"}, optional
        Give every class the same total weight, so that rare ones are predicted too.
    gram : {"auto", "memory", "disk", "recompute"}, optional
        Where the Gram matrix is kept between the solver's passes over it.
    """

    kernel: str | None = None
    length_scale: str | None = None
    ridge: str | None = None
    task: Literal["regress", "classify"] | None = None
    target: tuple[str, ...] = ()
    target_transform: Literal["none", "log", "log1p", "sqrt", "arcsinh"] | None = None
    class_weight: Literal["balanced"] | None = None
    gram: Literal["auto", "memory", "disk", "recompute"] | None = None

    def load_config(self, compute: ComputeFlags, like: "Settings | None" = None) -> "Config":
        """Start from `like`, and override it with the config file and then with the flags."""
        from distreg_dask.config import Config, compute_overrides, parse_assignments

        flags: dict[str, dict[str, Any]] = {
            "embedding": {"name": self.embedding, "ignore": self.ignore},
            "regression": {
                "kernel": self.kernel,
                "length_scale": _parse_number(self.length_scale),
                "ridge": _parse_number(self.ridge),
                "task": self.task,
                "target": self.target,
                "target_transform": self.target_transform,
                "class_weight": self.class_weight,
            },
            "compute": {"gram": self.gram},
        }
        sections = parse_assignments(self.set)
        for section, values in flags.items():
            given = {key: value for key, value in values.items() if value not in (None, ())}
            sections.setdefault(section, {}).update(given)
        sections["compute"] |= compute_overrides(**vars(compute))
        return Config.load(self.config, sections, like)


def open_from_config(location: str, config: "Config") -> "Study":
    """Open the study at `location` with a config's ``[compute]``, showing progress on stderr."""
    from distreg_dask.study import Study

    return Study.from_config(config, location, progress=True)


def has_table_suffix(location: str) -> bool:
    """Return whether `location` has the extension of a table file, and is not a folder."""
    suffixes = (".csv", ".tsv", ".parquet", ".pq", ".xlsx", ".jsonl")
    return PurePath(location).suffix.lower() in suffixes and not os.path.isdir(location)


def require_study_or_model(command: str, first: str, output: str) -> None:
    """Refuse a file of points in the place of a command's study or model file."""
    if has_table_suffix(first) or first.lower().endswith(".h5ad"):
        raise InputError(
            f"{first} is not a distreg model or study. Name one before the files, as in "
            f"`distreg {command} my-study {first} -o {output}`."
        )


def _parse_number(text: str | None) -> float | str | None:
    """Convert a number to a float. Other text, such as ``auto``, is left for the settings."""
    try:
        return None if text is None else float(text)
    except ValueError:
        return text
