"""The Prefect flows. Their parameters are paths and addresses, never data or credentials."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from prefect import flow
from prefect.flow_engine import FlowRunTimeoutError

from distreg_dask.config import Config, compute_overrides
from distreg_dask.errors import RunError, counted
from distreg_dask.experiments import run_experiment
from distreg_dask.refresh import Refresh
from distreg_dask.runtime.provider import ExecutorProvider
from distreg_dask.settings import ComputeSettings
from distreg_dask.study import Study
from distreg_flows.artifacts import publish_experiment, publish_model, publish_refresh, publish_text
from distreg_flows.environment import DEADLINE, deadline_seconds, require_absolute
from distreg_flows.monitor import PrefectMonitor, redact_errors, wait_for_server

# A run that hung would otherwise hold its deployment's slot, and every later run would be dropped.
DEADLINE_SECONDS = deadline_seconds()


class ChecksFailed(RunError):
    """A scheduled run breached a limit in the ``[checks]`` section of its config."""


@flow(name="distreg-refresh", persist_result=False, timeout_seconds=DEADLINE_SECONDS)
def refresh(config: str, scheduler: str | None = None) -> dict[str, Any]:
    """Add new files to a study, check the model in service, fit and predict.

    Parameters
    ----------
    config : str
        The absolute path of a TOML config file.
    scheduler : str, optional
        The address of a Dask scheduler. It overrides the cluster that the config names.

    Returns
    -------
    dict
        What ``distreg run --json`` prints.

    Raises
    ------
    ChecksFailed
        If a limit in the config's ``[checks]`` section is breached.

    Examples
    --------
    >>> from pathlib import Path
    >>> from distreg_flows.flows import refresh
    >>> _ = Path("bags.csv").write_text("bag,x\\na,0.5\\na,1.5\\nb,2.0\\n")
    >>> _ = Path("config.toml").write_text('[data]\\nstudy = "study"\\nfiles = "bags.csv"')
    >>> refresh(str(Path("config.toml").resolve()))["add"]["added"]
    2
    """
    return asdict(_refresh(_load_config(config, scheduler), lambda result: None))


@flow(name="distreg-embed", persist_result=False, timeout_seconds=DEADLINE_SECONDS)
def embed(config: str, scheduler: str | None = None) -> dict[str, Any]:
    """Add new files to a study, embed their bags, and write ``embed.output``. It needs no labels.

    Parameters
    ----------
    config : str
        The absolute path of a TOML config file.
    scheduler : str, optional
        The address of a Dask scheduler. It overrides the cluster that the config names.

    Returns
    -------
    dict
        What `refresh` returns. Its ``embed`` is what ``distreg embed --json`` prints.

    Raises
    ------
    ChecksFailed
        If a limit in the config's ``[checks]`` section is breached.

    Examples
    --------
    >>> from pathlib import Path
    >>> from distreg_flows.flows import embed
    >>> _ = Path("bags.csv").write_text("bag,x\\na,0.5\\na,1.5\\nb,2.0\\n")
    >>> _ = Path("config.toml").write_text('[data]\\nstudy = "study"\\nfiles = "bags.csv"')
    >>> embed(str(Path("config.toml").resolve()))["embed"]["n_bags"]
    2
    """
    return asdict(_refresh(_load_config(config, scheduler), lambda result: None, only_embed=True))


@flow(name="distreg-score", persist_result=False, timeout_seconds=DEADLINE_SECONDS)
def score(
    config: str,
    files: list[str],
    output: str,
    model: int | None = None,
    interval: float | None = None,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Predict the bags in some files, with a model of the config's study.

    Parameters
    ----------
    config : str
        The absolute path of a TOML config file.
    files : list of str
        The files or glob patterns to predict, as URLs or as paths from the config's folder.
    output : str
        The ``.csv`` or ``.parquet`` file to write, or a folder such as ``predictions/`` for Parquet
        parts, as a URL or a path from the config's folder.
    model : int, optional
        The number of the model to use. By default the one in service.
    interval : float, optional
        Add conformal intervals at this level, such as 0.9.
    scheduler : str, optional
        The address of a Dask scheduler. It overrides the cluster that the config names.

    Returns
    -------
    dict
        ``n_predictions``, and ``n_flagged``, the number of bags that are marked as unusual.

    Examples
    --------
    >>> from pathlib import Path
    >>> from distreg_dask import Study
    >>> from distreg_flows.flows import score
    >>> study = Study("study")
    >>> _ = study.simulate("modes", bags=20, points=20)
    >>> _ = study.fit("sliced")
    >>> _ = Path("new.csv").write_text("bag,x1,x2\\na,0.5,1.0\\na,1.5,0.0\\n")
    >>> _ = Path("config.toml").write_text('[data]\\nstudy = "study"')
    >>> score(str(Path("config.toml").resolve()), ["new.csv"], "out.csv")["n_predictions"]
    1
    """
    loaded = _load_config(config, scheduler)
    *files, output = (
        path if "://" in path else os.path.join(os.path.dirname(config), os.path.expanduser(path))
        for path in (*files, output)
    )
    with redact_errors(), Study.from_config(loaded, progress=PrefectMonitor()) as study:
        result = study.write_predictions(
            files,
            model=model,
            interval=interval,
            output=output,
            **vars(loaded.reading_to_predict),
        )
    count, flagged = counted(result.n_predictions, "prediction"), result.n_flagged
    wait_for_server()
    publish_text("distreg-scored", [f"Wrote {count} ({flagged:,} unusual) to {output}."])
    return {"n_predictions": result.n_predictions, "n_flagged": flagged}


@flow(name="distreg-count-modes", persist_result=False, timeout_seconds=DEADLINE_SECONDS)
def count_modes(
    output: str, quick: bool = False, workers: int | None = None, scheduler: str | None = None
) -> dict[str, Any]:
    """Run the paper's mode-counting experiment, as ``distreg experiment modes`` does.

    Parameters
    ----------
    output : str
        The absolute path or the URL of the folder for tables and figures. Cells of the grid that
        are already there are reused.
    quick : bool, default False
        Use a small grid that takes seconds.
    workers : int, optional
        The number of processes of a local Dask cluster; 0 works in this process.
    scheduler : str, optional
        The address of a running Dask scheduler, to use instead of a local cluster.

    Returns
    -------
    dict
        The fields of `distreg_dask.experiments.ExperimentResult`.

    Examples
    --------
    >>> from pathlib import Path
    >>> from distreg_flows.flows import count_modes
    >>> count_modes(str(Path("results").resolve()), quick=True)["name"]
    'modes'
    """
    if "://" not in output:
        require_absolute("output", output)
    compute = ComputeSettings.of("compute", {"workers": workers, "scheduler": scheduler or None})
    with redact_errors(), ExecutorProvider(compute) as executors:
        executor = executors.get(large=not quick)
        result = run_experiment("modes", output, quick, executor, PrefectMonitor())
        wait_for_server()
        publish_experiment(result)
    return asdict(result)


def run_refresh_flow(config: Config, on_result: Callable[[Refresh], None]) -> None:
    """Run the `refresh` flow on a loaded config, and pass its result to `on_result`.

    `on_result` is called even if a check is breached. The flow run has no parameters, since
    Prefect stores them and a config may hold credentials.
    """

    name = embed.name if config.only_embeds else refresh.name

    @flow(name=name, persist_result=False, timeout_seconds=DEADLINE_SECONDS)
    def run() -> None:
        _refresh(config, on_result)

    try:
        run()
    except FlowRunTimeoutError:
        raise RunError(
            f"The run passed its deadline of {DEADLINE_SECONDS:,g} s. Finished work is kept: run "
            f"it again, or allow more time with {DEADLINE}."
        ) from None


def _refresh(
    config: Config, on_result: Callable[[Refresh], None], only_embed: bool = False
) -> Refresh:
    with redact_errors(), Study.from_config(config, progress=PrefectMonitor()) as study:
        result = study.refresh(config, only_embed=only_embed)
        on_result(result)
        wait_for_server()
        publish_refresh(result, study.location)
        if result.fit and result.fit.created:
            publish_model(study.location, result.fit.model)
    if result.breaches:
        raise ChecksFailed(" ".join(result.breaches))
    return result


def _load_config(path: str, scheduler: str | None) -> Config:
    require_absolute("config", path)
    # A deployment passes an empty string when DISTREG_SCHEDULER is not set.
    return Config.load(path, {"compute": compute_overrides(scheduler=scheduler or None)})
