"""Groups of flags that several commands share."""

import os
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from distreg_dask.readers.options import ReadOptions

if TYPE_CHECKING:
    from distreg_dask.config import Config
    from distreg_dask.runtime.monitor import Monitor
    from distreg_dask.study import Study

Json = Annotated[bool, Parameter(help="Print the result as JSON.")]
Output = Annotated[str, Parameter(name=["--output", "-o"], metavar="PATH")]
Reading = Annotated[ReadOptions, Parameter(name="*", group="Reading")]


@Parameter(name="*", group="Computing")
@dataclass(frozen=True)
class Compute:
    """Where the work is done.

    Attributes
    ----------
    workers : int, optional
        Start a local Dask cluster of this many processes; 0 works in this process. By default,
        only large jobs start one.
    scheduler : str, optional
        Use the Dask cluster at this address.
    memory : str, optional
        The memory of each worker, such as 4GB.
    """

    workers: int | None = None
    scheduler: str | None = None
    memory: str | None = None

    def overrides(self) -> dict[str, Any]:
        """The keys of ``[compute]`` that these flags set. One kind of cluster ousts the other."""
        given = {key: value for key, value in vars(self).items() if value is not None}
        return {"workers": None, "scheduler": None, **given} if given.keys() - {"memory"} else given

    def open(self, location: str) -> "Study":
        """The study at a location, with progress on stderr."""
        from distreg_dask.study import Study

        return Study(
            location, self.workers, scheduler=self.scheduler, memory=self.memory, progress=True
        )


@Parameter(name="*", group="Model")
@dataclass(frozen=True)
class Fitting:
    """What is fitted.

    Attributes
    ----------
    config : str, optional
        A TOML file of settings. Flags beat it.
    embedding : str, optional
        auto (the default), sliced, sinkhorn, mean, exact, or the name of one that is installed.
    kernel : str, optional
        The kernel between bags: auto, gaussian, laplace, matern32, matern52, cauchy or linear.
    length_scale : str, optional
        The distance between bags that the kernel counts as 1, or auto.
    ridge : str, optional
        The penalty λ in (K + nλI)α = Y − Ȳ, or auto.
    task : {"regress", "classify"}, optional
        By default, text targets are classes and numbers are not.
    target : tuple of str
        Fit only this one of the study's targets. Repeat it for several.
    ignore : tuple of str
        Leave out the features and covariates that match this pattern.
    gram : {"auto", "memory", "disk", "recompute"}, optional
        Where each pass of the solver finds its tiles.
    set : tuple of str
        Any key of a config file, as SECTION.KEY=VALUE. Repeat it for several.
    """

    config: str | None = None
    embedding: str | None = None
    kernel: str | None = None
    length_scale: str | None = None
    ridge: str | None = None
    task: Literal["regress", "classify"] | None = None
    target: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    gram: Literal["auto", "memory", "disk", "recompute"] | None = None
    set: tuple[str, ...] = ()

    def load(self, compute: Compute) -> "Config":
        """The config file, if any, under these flags."""
        from distreg_dask.config import Config, assignments

        flags: dict[str, dict[str, Any]] = {
            "embedding": {"name": self.embedding, "ignore": self.ignore},
            "regression": {
                "kernel": self.kernel,
                "length_scale": _number(self.length_scale),
                "ridge": _number(self.ridge),
                "task": self.task,
                "target": self.target,
            },
            "compute": {"gram": self.gram},
        }
        sections = assignments(self.set)
        for section, values in flags.items():
            given = {key: value for key, value in values.items() if value not in (None, ())}
            sections.setdefault(section, {}).update(given)
        sections["compute"] |= compute.overrides()
        return Config.load(self.config, sections)


def open_configured(location: str, config: "Config", progress: "bool | Monitor" = True) -> "Study":
    """The study at a location, computing as a config says. By default, progress is on stderr."""
    from distreg_dask.study import Study

    compute = config.settings.compute
    return Study(
        location,
        compute.workers,
        scheduler=compute.scheduler,
        memory=compute.memory,
        progress=progress,
    )


def names_a_table(location: str) -> bool:
    """Whether a name ends as those of tables do, and is no folder."""
    suffixes = (".csv", ".tsv", ".parquet", ".pq", ".xlsx", ".jsonl")
    return PurePath(location).suffix.lower() in suffixes and not os.path.isdir(location)


def _number(text: str | None) -> float | str | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text
