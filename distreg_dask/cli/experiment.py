"""The command that reproduces the paper."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from distreg_dask.cli.flags import Compute, Json, Output
from distreg_dask.cli.show import show
from distreg_dask.errors import InputError, counted

if TYPE_CHECKING:
    from distreg_dask.runtime.executor import Executor

Numbers = Annotated[tuple[int, ...], Parameter(consume_multiple=True, group="Grid")]
Names = Annotated[tuple[str, ...], Parameter(consume_multiple=True, group="Grid")]


def experiment(
    name: Literal["modes", "rates", "bias", "entropy"],
    /,
    *,
    output: Output,
    quick: bool = False,
    published: str | None = None,
    embedding: Names = (),
    bags: Numbers = (),
    points: Numbers = (),
    dim: Numbers = (),
    max_modes: Numbers = (),
    repetitions: Annotated[int | None, Parameter(group="Grid")] = None,
    compute: Compute = Compute(),
    json: Json = False,
) -> None:
    """Reproduce one of the paper's experiments.

    Parameters
    ----------
    name
        Mode counting, the rates in n and N, the embeddings' bias, or entropy regression.
    output
        The folder for tables and figures. Cells that it holds are not computed again.
    quick
        Use a grid that takes seconds.
    published
        For modes, a CSV file of the authors' scores. By default, published/mode_counting.csv under
        $DISTREG_DATA.
    embedding
        Only these embeddings.
    bags
        These numbers of bags.
    points
        These numbers of points in a bag.
    dim
        For modes, these dimensions.
    max_modes
        For modes, these largest numbers of components.
    repetitions
        How many times to measure each cell, on fresh bags.
    """
    from distreg_dask.experiments import run_experiment
    from distreg_dask.runtime.progress import ConsoleMonitor

    with executor_for(compute, large=not quick) as executor:
        result = run_experiment(
            name,
            output,
            quick,
            executor,
            ConsoleMonitor(),
            repetitions=repetitions,
            published_scores=published,
            embedding=embedding,
            bags=bags,
            points=points,
            dim=dim,
            max_modes=max_modes,
        )
    work = f"Computed {counted(result.computed, 'cell')} and reused {result.reused:,}."
    files = (f"  {location}" for location in [*result.tables, *result.figures])
    show(result, [*result.findings, f"{work} Wrote:", *files], json)


@contextmanager
def executor_for(flags: Compute, large: bool) -> Iterator["Executor"]:
    """The cluster that the flags name; else this process, or a local cluster if `large`."""
    from distreg_dask.runtime.executor import ThreadExecutor
    from distreg_dask.runtime.memory import cores
    from distreg_dask.settings import ComputeSettings

    compute = ComputeSettings.of("compute", vars(flags))
    if compute.workers is not None and compute.scheduler:
        raise InputError("Give --workers for a local cluster or --scheduler for another, not both.")
    if compute.scheduler or compute.workers or (compute.workers is None and large and cores() > 1):
        from distreg_dask.runtime.cluster import connect
        from distreg_dask.runtime.dask_executor import DaskExecutor

        with connect(compute.workers or cores(), compute.scheduler, compute.memory) as client:
            yield DaskExecutor(client, compute.memory)
    else:
        yield ThreadExecutor(compute.memory)
