"""The command that reproduces the paper's experiments."""

from typing import Annotated, Literal

from cyclopts import Parameter

from distreg_dask.cli.flags import ComputeFlags, JsonFlag, OutputFlag
from distreg_dask.cli.show import show
from distreg_dask.errors import counted

GridNumbers = Annotated[tuple[int, ...], Parameter(consume_multiple=True, group="Grid")]
GridNames = Annotated[tuple[str, ...], Parameter(consume_multiple=True, group="Grid")]


def experiment(
    name: Literal["modes", "rates", "bias", "entropy"],
    /,
    *,
    output: OutputFlag,
    quick: bool = False,
    published: str | None = None,
    embedding: GridNames = (),
    bags: GridNumbers = (),
    points: GridNumbers = (),
    dim: GridNumbers = (),
    max_modes: GridNumbers = (),
    repetitions: Annotated[int | None, Parameter(group="Grid")] = None,
    compute: ComputeFlags = ComputeFlags(),
    json: JsonFlag = False,
) -> None:
    """Reproduce one of the paper's experiments.

    Parameters
    ----------
    name
        The experiment: counting modes, the error's rates in the numbers of bags and points, the
        embeddings' bias, or predicting entropy.
    output
        The folder for tables and figures. Cells of the grid that are already there are reused.
    quick
        Use a small grid that takes seconds.
    published
        For modes, a CSV file of the authors' scores. By default, published/mode_counting.csv under
        $DISTREG_DATA.
    embedding
        The embeddings to run.
    bags
        The numbers of bags to try.
    points
        The numbers of points per bag to try.
    dim
        For modes, the dimensions to try.
    max_modes
        For modes, the largest numbers of mixture components to try.
    repetitions
        How many times to measure each cell, on fresh bags.
    """
    from distreg_dask.experiments import run_experiment
    from distreg_dask.runtime.progress import ConsoleMonitor
    from distreg_dask.runtime.provider import ExecutorProvider
    from distreg_dask.settings import ComputeSettings

    with ExecutorProvider(
        ComputeSettings.of("compute", vars(compute)), monitor=ConsoleMonitor()
    ) as executors:
        result = run_experiment(
            name,
            output,
            quick,
            executors.get(large=not quick),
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
