"""Scoring what awaits prediction, unless an earlier run has scored just that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial

import numpy as np

from distreg_dask.artifacts import catalogs, models
from distreg_dask.artifacts.history import Entry
from distreg_dask.config import Config, PredictSettings
from distreg_dask.core.table import Table
from distreg_dask.errors import InputError, without_secrets
from distreg_dask.output import write_tables
from distreg_dask.pipeline.embed.bags import embeddable
from distreg_dask.pipeline.predict.predictor import Predictor
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.readers import ReadOptions, Source, expand
from distreg_dask.refresh.arrivals import Skipped, list_inputs, warn_of_skipped
from distreg_dask.refresh.run_state import read_note, write_note
from distreg_dask.workspace import Workspace
from distreg_storage import fingerprint


@dataclass(frozen=True)
class Scoring:
    """A table of predictions.

    Attributes
    ----------
    output : the file that holds them, with ``{date}``, ``{run}`` and ``{model}`` filled in
    written : False if the output was up to date, or if no file could be scored
    n_flagged : the rows that are unlike anything in training
    """

    output: str
    model: int
    written: bool = False
    n_predictions: int = 0
    n_flagged: int = 0
    skipped_files: Skipped = field(default_factory=list)


def score_awaiting(workspace: Workspace, config: Config, entry: Entry) -> Scoring | None:
    """Write ``predict.output`` for ``predict.files``, or for the study's own bags.

    The run's `entry` in the history gives the output its date and number.
    """
    if config.predict.output is None:
        return None
    scoring = workspace.monitor.stage("predict", partial(_score, workspace, config, entry))
    warn_of_skipped(workspace, scoring.skipped_files if scoring else [])
    return scoring


def _score(workspace: Workspace, config: Config, entry: Entry) -> Scoring | None:
    asked, options = config.predict, config.reading_to_predict
    files = list_inputs(asked.files, config).sources
    if asked.files and not files:
        return None
    with workspace.open_in_process() as run:
        model = with_recovery(run, partial(models.load, run.store, asked.model))
        catalog = catalogs.load(run.store)
        predictor = Predictor(run, model, catalog, workspace.executor_for)
        predictor.check(asked.interval, asked.by)

        # `terms` decides whether a file is good, and `request` what the rows are.
        stamps = {source.name: source.stamp for source in files}
        terms = fingerprint(vars(options), asked.by, _stamps(asked.targets), model.space.name)
        bags = [catalog.bag_keys, catalog.fields] if asked.by or not files else None
        request = fingerprint(terms, asked.model_dump(), model.number, stamps, bags)
        topic = f"predict-{fingerprint(asked.output)}"
        last = read_note(run.store, topic)
        if last.get("request") == request:
            # A dated output stays up to date under the name that it was given at the time.
            output = asked.output_name(**last.get("placeholders", {}))
            if last["output"] == _stamps(output):
                return replace(Scoring(**last["scoring"]), written=False)

        placeholders = {"date": entry.time[:10], "run": entry.run, "model": model.number}
        output = asked.output_name(**placeholders)

        known = last["errors"] if last.get("terms") == terms else {}
        errors = {
            name: error for name, (stamp, error) in known.items() if stamps.get(name) == stamp
        }
        rows = (
            _of_files(predictor, files, options, asked.by, errors)
            if files
            else _predict_own_bags(predictor, asked)
        )

        skipped = [{"file": name, "error": error} for name, error in sorted(errors.items())]
        scoring = Scoring(without_secrets(output), model.number, skipped_files=skipped)
        if rows is not None:
            table = predictor.table(rows, asked.interval, asked.by)
            write_tables([table], output)
            flags = [*table.values()][-1]
            scoring = replace(
                scoring, written=True, n_predictions=len(flags), n_flagged=int(flags.sum())
            )
        note = {
            "terms": terms,
            "request": request,
            "placeholders": placeholders,
            "output": _stamps(output),
            "errors": {name: [stamps[name], error] for name, error in errors.items()},
            "scoring": asdict(scoring),
        }
        write_note(run.store, topic, note)
        return scoring


def _predict_own_bags(predictor: Predictor, asked: PredictSettings) -> Table:
    """A bag that awaits a covariate cannot be scored as yet."""
    catalog = predictor.catalog
    wanted = np.flatnonzero(~(catalog.labelled & asked.unlabelled))
    ready = embeddable(catalog, predictor.model.space.encoder)
    return predictor.score_stored(np.intersect1d(wanted, ready), asked.by)


def _of_files(
    predictor: Predictor,
    files: Sequence[Source],
    options: ReadOptions,
    by: str | None,
    errors: dict[str, str],
) -> Table | None:
    """Score the good files together, since a bag may span several. The others join `errors`."""

    def score(sources: Sequence[Source]) -> Table | None:
        good = [source for source in sources if source.name not in errors]
        return predictor.score_files(good, options, by) if good else None

    try:
        return score(files)
    except InputError:
        for source in files:
            try:
                score([source])
            except InputError as error:
                errors[source.name] = str(error)
    return score(files)


def _stamps(location: str | None) -> list[str]:
    return [source.stamp for source in expand([location] if location else [], allow_empty=True)]
