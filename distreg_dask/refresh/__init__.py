"""One unattended run: take in what has arrived, check it, fit, predict and tidy up.

Each step first looks whether it has anything to do, so a run with nothing new starts no cluster.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from distreg_dask.artifacts import catalogs, models
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.config import Config
from distreg_dask.core.labels import is_given
from distreg_dask.pipeline.fit.driver import FitResult, fit, serve, up_to_date
from distreg_dask.pipeline.ingest.add_remove import AddResult
from distreg_dask.refresh.arrivals import Skipped, take_in
from distreg_dask.refresh.checks import Review, review, skipping_breaches
from distreg_dask.refresh.predictions import Scoring, score_awaiting
from distreg_dask.refresh.tidying import tidy
from distreg_dask.settings import RegressionSettings
from distreg_dask.workspace import Workspace

__all__ = ["Refresh", "Review", "Scoring", "refresh"]


@dataclass(frozen=True)
class Refresh:
    """What one run did.

    Attributes
    ----------
    fit : None if a check was breached, or if there are too few labels as yet
    skipped_files : the ``file`` and the ``error`` of each that is present and cannot be used
    review : how the model that was in service does on what has come since it was fitted
    breaches : a sentence for each limit of ``[checks]`` that was passed
    predict : None if there is no output, no model or nothing to score
    model : the number of the model in service afterwards, if there is one
    """

    add: AddResult
    fit: FitResult | None = None
    skipped_files: Skipped = field(default_factory=list)
    review: Review | None = None
    breaches: list[str] = field(default_factory=list)
    predict: Scoring | None = None
    model: int | None = None


def refresh(workspace: Workspace, config: Config) -> Refresh:
    """Bring a study and its predictions up to date. A breach is reported, and not raised."""
    added, skipped = take_in(workspace, config)
    breaches = skipping_breaches(config.checks, skipped)
    result = Refresh(added, skipped_files=skipped, breaches=breaches)
    if not workspace.exists():
        return result

    result = _check_and_fit(workspace, config, result)
    if result.model and (scoring := score_awaiting(workspace, config)):
        skipped = [*skipped, *scoring.skipped_files]
        others = [breach for breach in result.breaches if breach not in breaches]
        breaches = [*skipping_breaches(config.checks, skipped), *others]
        result = replace(result, predict=scoring, skipped_files=skipped, breaches=breaches)
    tidy(workspace, config)
    return result


def _check_and_fit(workspace: Workspace, config: Config, result: Refresh) -> Refresh:
    """The check and the fit share an account, since the first embeds bags for the second."""
    with workspace.looking() as run:
        catalog = catalogs.load(run.store)
        reviewed = review(run, workspace, catalog)
        breaches = result.breaches + (reviewed.breaches(config.checks) if reviewed else [])
        for key in reviewed.idle(config.checks) if reviewed else ():
            run.warn(f"checks.{key} limits nothing, since no target has that score.")

        fitted = None
        if len(catalog) and not catalog.roles.targets and config.reading.targets is None:
            run.warn(
                "The study has no target, so no model is fitted. Set data.targets to a table of "
                "labels. If they are a column of the points, set data.target and start a new study."
            )
        elif not _has_labels(catalog, config.settings.regression):
            run.note("There are too few labelled bags to fit a model as yet.")
        elif not breaches and (fitted := up_to_date(run, catalog, config.settings)) is None:
            with workspace.writing(large=None) as writer:
                account = replace(run, executor=writer.executor, confirm=writer.confirm)
                fitted = fit(account, config.settings)
        elif fitted:
            serve(run, fitted.model, catalog.version)
        number = models.in_service(run.store) or None
    return replace(result, fit=fitted, review=reviewed, breaches=breaches, model=number)


def _has_labels(catalog: Catalog, settings: RegressionSettings) -> bool:
    """Whether each target has two numbers, or two classes. A misspelt name is left to `fit`."""

    def enough(name: str) -> bool:
        column = catalog.fields[name]
        given = column[is_given(column)]
        classes = column.dtype == object or settings.task == "classify"
        return len(np.unique(given) if classes else given) >= 2

    known = catalog.roles.targets
    return bool(known) and all(enough(name) for name in settings.target or known if name in known)
