"""The commands that change a study's bags."""

from typing import Literal

from distreg_dask.cli.flags import ComputeFlags, JsonFlag, ReadingFlags, has_table_suffix
from distreg_dask.cli.show import show
from distreg_dask.errors import InputError, counted
from distreg_dask.readers.options import ReadOptions
from distreg_dask.summaries import describe_addition


def add(
    study: str,
    /,
    *files: str,
    reading: ReadingFlags = ReadOptions(),
    replace: bool = False,
    append: bool = False,
    link: bool = False,
    dry_run: bool = False,
    compute: ComputeFlags = ComputeFlags(),
    json: JsonFlag = False,
) -> None:
    """Add bags or labels to a study, creating the study if need be.

    Parameters
    ----------
    study
        The study's folder, or a URL such as s3://bucket/study.
    files
        Files, folders or glob patterns. The usual input is a table with a row per point.
    replace
        If the study already has a bag, replace its points with these.
    append
        If the study already has a bag, add these points to it. No file is counted twice.
    link
        Use Zarr stores where they lie, and copy no points. Add one again when it has changed.
    dry_run
        Check the files and count the changes, but write nothing.
    """
    if not files and reading.targets is None and has_table_suffix(study):
        raise InputError(f"Name the study before the files, as in `distreg add my-study {study}`.")
    with compute.open_study(study) as opened:
        result = opened.add(
            files, replace=replace, append=append, link=link, dry_run=dry_run, **vars(reading)
        )
    show(result, describe_addition(result, dry_run), json)


def remove(
    study: str,
    /,
    *ids: str,
    before: str | None = None,
    missing_ok: bool = False,
    json: JsonFlag = False,
) -> None:
    """Remove bags from a study.

    Parameters
    ----------
    study
        The study's folder or URL.
    ids
        The ids of the bags.
    before
        Remove the bags that were over by this date or time, such as 2024-03-31.
    missing_ok
        Pass over an id that the study does not have.
    """
    if not ids and before is None:
        raise InputError("There is nothing to remove. Give the ids of bags, or --before DATE.")
    result = ComputeFlags().open_study(study).remove(ids, before=before, missing_ok=missing_ok)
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
    compute: ComputeFlags = ComputeFlags(),
    json: JsonFlag = False,
) -> None:
    """Generate bags, as a study or as a table.

    Parameters
    ----------
    name
        What the label is: the number of modes of a Gaussian mixture, or the entropy of the first
        coordinate of a rotated Gaussian.
    out
        The new study to create, or the table to write if the name ends in .parquet or .csv.
    bags
        The number of bags.
    points
        The number of points in each bag.
    dim
        For modes, the dimension of the points. By default 2.
    max_modes
        For modes, the largest number of mixture components. By default 2.
    seed
        The random seed of the simulation. By default 0.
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
    elif has_table_suffix(out):
        raise InputError(f"{out}: end a table's name in .csv or .parquet, or name a folder.")
    else:
        with compute.open_study(out) as study:
            study.simulate(name, bags, points, dim, max_modes, seed)
    result = {"output": out, "n_bags": bags, "n_points": bags * points}
    show(result, [f"Wrote {counted(bags, 'bag')} of {counted(points, 'point')} to {out}."], json)
