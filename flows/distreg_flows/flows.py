"""The flows. Their parameters are paths and addresses, never data or credentials."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from prefect import flow

from distreg_dask.cli.experiment import executor_for
from distreg_dask.cli.flags import Compute, Fitting, open_configured
from distreg_dask.config import Config
from distreg_dask.errors import InputError, RunError, counted, without_secrets
from distreg_dask.experiments import run_experiment
from distreg_dask.refresh import Refresh
from distreg_flows.artifacts import publish_experiment, publish_model, publish_refresh, publish_text
from distreg_flows.monitor import PrefectMonitor, redact_errors


class ChecksFailed(RunError):
    """A run went beyond a limit of ``[checks]``."""


@flow(name="distreg-refresh", persist_result=False)
def refresh(config: str, scheduler: str | None = None) -> dict[str, Any]:
    """Take in new files, check the model in service, fit and predict.

    Parameters
    ----------
    config : the absolute path of a TOML config
    scheduler : the address of a Dask cluster, in place of what the config says
    """
    return asdict(_refresh(_load(config, scheduler), lambda result: None))


@flow(name="distreg-score", persist_result=False)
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
    config, scheduler : as for `refresh`
    files, output : what to read and to write, as URLs or as paths from the config's folder
    model : a model's number; by default the one in service
    interval : the level of conformal intervals, such as 0.9
    """
    loaded = _load(config, scheduler)
    *files, output = (
        path if "://" in path else os.path.join(os.path.dirname(config), os.path.expanduser(path))
        for path in (*files, output)
    )
    with redact_errors(), open_configured(loaded.study, loaded, PrefectMonitor()) as study:
        frame = study.predict(
            files,
            model=model,
            interval=interval,
            output=output,
            **vars(loaded.reading_to_predict),
        )
    flagged = int(frame.iloc[:, -1].sum())
    count = counted(len(frame), "prediction")
    publish_text("distreg-scored", [f"Wrote {count} ({flagged:,} unusual) to {output}."])
    return {"n_predictions": len(frame), "n_flagged": flagged}


@flow(name="distreg-count-modes", persist_result=False)
def count_modes(
    output: str, quick: bool = False, workers: int | None = None, scheduler: str | None = None
) -> dict[str, Any]:
    """The mode-counting experiment, as ``distreg experiment modes`` runs it.

    Parameters
    ----------
    output : an absolute path or a URL. Cells that it holds are not computed again
    quick : use a grid that takes seconds
    workers, scheduler : the size of a local Dask cluster, or the address of another
    """
    if "://" not in output:
        _require_absolute("output", output)
    compute = Compute(workers, scheduler or None)
    with redact_errors(), executor_for(compute, large=not quick) as executor:
        result = run_experiment("modes", output, quick, executor, PrefectMonitor())
        publish_experiment(result)
    return asdict(result)


def refresh_now(config: Config, report: Callable[[Refresh], None]) -> None:
    """Run `refresh` on a config that is loaded already, and `report` its result, breach or not.

    This run has no parameters, since Prefect stores them and a config may hold credentials.
    """

    @flow(name=refresh.name, persist_result=False)
    def run() -> None:
        _refresh(config, report)

    run()


def _refresh(config: Config, report: Callable[[Refresh], None]) -> Refresh:
    with redact_errors(), open_configured(config.study, config, PrefectMonitor()) as study:
        result = study.refresh(config)
        report(result)
        publish_refresh(result)
        if result.fit and result.fit.created:
            publish_model(study.location, result.fit.model)
    if result.breaches:
        raise ChecksFailed(
            f"{' '.join(result.breaches)} Mend the data, change the limit, or accept the new bags "
            "with `distreg fit`."
        )
    return result


def _load(path: str, scheduler: str | None) -> Config:
    _require_absolute("config", path)
    return Fitting(config=path).load(Compute(scheduler=scheduler or None))


def _require_absolute(parameter: str, path: str) -> None:
    if not os.path.isabs(path):
        raise InputError(
            f"The parameter {parameter} is {without_secrets(path)!r}, and a Prefect worker runs in "
            "a temporary folder. Give an absolute path."
        )
