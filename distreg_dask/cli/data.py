"""The commands that change a study's bags."""

from typing import Annotated, Literal

from cyclopts import Parameter

from distreg_dask.cli.flags import Compute, Json, Reading, names_a_table
from distreg_dask.cli.show import describe_addition, show
from distreg_dask.errors import InputError, counted
from distreg_dask.readers.options import ReadOptions


def add(
    study: str,
    /,
    *files: str,
    reading: Reading = ReadOptions(),
    replace: bool = False,
    append: bool = False,
    dry_run: bool = False,
    compute: Compute = Compute(),
    json: Json = False,
) -> None:
    """Take bags or labels into a study, creating it if need be.

    Parameters
    ----------
    study
        A folder, or a URL such as s3://bucket/study.
    files
        Files, folders or patterns. The usual one is a table with a row per point.
    replace
        Let a bag's rows take the place of those that the study has.
    append
        Let a bag's rows join those that the study has. No file is counted twice.
    dry_run
        Check and count, but write nothing.
    """
    if not files and reading.targets is None and names_a_table(study):
        raise InputError(f"Name the study before the files, as in `distreg add my-study {study}`.")
    with compute.open(study) as opened:
        result = opened.add(files, replace=replace, append=append, dry_run=dry_run, **vars(reading))
    show(result, describe_addition(result, dry_run), json)


def remove(
    study: str, /, *ids: Annotated[str, Parameter(required=True)], json: Json = False
) -> None:
    """Remove bags from a study.

    Parameters
    ----------
    study
        A folder or URL.
    ids
        The ids of the bags.
    """
    result = Compute().open(study).remove(ids)
    show(result, describe_addition(result), json)


def simulate(
    name: Literal["modes", "entropy"],
    out: str,
    /,
    *,
    bags: int,
    points: int,
    dim: int = 2,
    max_modes: int = 2,
    seed: int = 0,
    compute: Compute = Compute(),
    json: Json = False,
) -> None:
    """Generate bags, as a study or as a table.

    Parameters
    ----------
    name
        The label: how many modes a Gaussian mixture has, or the entropy of the first coordinate
        of a rotated Gaussian.
    out
        A new study, or a table if it ends in .parquet or .csv.
    bags
        How many bags.
    points
        How many points in each.
    dim
        The points' dimension, for modes. By default 2.
    max_modes
        The most components, for modes. By default 2.
    seed
        Another seed gives other bags. By default 0.
    """
    if out.lower().endswith((".parquet", ".pq", ".csv")):
        from distreg_dask.output import write_tables
        from distreg_dask.pipeline.ingest.simulate import Simulation, long_tables
        from distreg_dask.pipeline.run import Run
        from distreg_dask.runtime.executor import ThreadExecutor
        from distreg_dask.runtime.progress import ConsoleMonitor
        from distreg_storage import MemoryStore

        simulation = Simulation(name, bags, points, dim, max_modes, seed)
        run = Run(MemoryStore(), ThreadExecutor(), ConsoleMonitor())
        write_tables(long_tables(run, simulation), out)
    elif names_a_table(out):
        raise InputError(f"{out}: end a table's name in .csv or .parquet, or name a folder.")
    else:
        with compute.open(out) as study:
            study.simulate(name, bags, points, dim, max_modes, seed)
    result = {"output": out, "n_bags": bags, "n_points": bags * points}
    show(result, [f"Wrote {counted(bags, 'bag')} of {counted(points, 'point')} to {out}."], json)
