"""Scoring what awaits prediction, unless an earlier run has scored just that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from distreg_dask.artifacts import catalogs, models
from distreg_dask.artifacts.history import Entry
from distreg_dask.config import Config
from distreg_dask.errors import InputError, without_secrets
from distreg_dask.pipeline.embed.bags import embeddable
from distreg_dask.pipeline.outputs import output_stamp
from distreg_dask.pipeline.predict.columns import PredictionColumns
from distreg_dask.pipeline.predict.predictor import Predictor
from distreg_dask.pipeline.predict.request import PredictRequest
from distreg_dask.pipeline.predict.results import PredictResult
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
    output : where they are, with ``{date}``, ``{run}`` and ``{model}`` filled in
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
    with workspace.open_for_input() as run:
        model = with_recovery(run, partial(models.load, run.store, asked.model))
        catalog = catalogs.load(run.store)
        predictor = Predictor(run, model, catalog, workspace.executor_for)
        wanted = PredictRequest(
            files, options, asked.unlabelled, asked.interval, asked.columns, keep_table=False
        )
        wanted = replace(wanted, additive=asked.additive)
        PredictionColumns.of(model, wanted)  # So that no file gets the blame.

        # `terms` decides whether a file is good, and `request` what the rows are.
        stamps = {source.name: source.stamp for source in files}
        terms = fingerprint(_as_json(options), asked.by, _stamps(asked.targets), model.space.name)
        bags = [catalog.bag_keys, catalog.fields] if asked.by or not files else None
        keys = asked.model_dump(exclude=None if asked.additive else {"additive"})
        request = fingerprint(terms, keys, model.number, stamps, bags)
        topic = f"predict-{fingerprint(asked.output)}"
        last = read_note(run.store, topic)
        if last.get("request") == request:
            # A dated output stays up to date under the name that it was given at the time.
            output = asked.output_name(**last.get("placeholders", {}))
            if last["output"] == output_stamp(output):
                return replace(Scoring(**last["scoring"]), written=False)

        placeholders = {"date": entry.time[:10], "run": entry.run, "model": model.number}
        output = asked.output_name(**placeholders)

        known = last["errors"] if last.get("terms") == terms else {}
        errors = {
            name: error for name, (stamp, error) in known.items() if stamps.get(name) == stamp
        }
        wanted = replace(wanted, output=output)
        result = _of_files(predictor, wanted, errors) if files else _of_own_bags(predictor, wanted)

        skipped = [{"file": name, "error": error} for name, error in sorted(errors.items())]
        scoring = Scoring(without_secrets(output), model.number, skipped_files=skipped)
        if result is not None:
            count, flagged = result.n_predictions, result.n_flagged_rows
            scoring = replace(scoring, written=True, n_predictions=count, n_flagged=flagged)
        note = {
            "terms": terms,
            "request": request,
            "placeholders": placeholders,
            "output": output_stamp(output),
            "errors": {name: [stamps[name], error] for name, error in errors.items()},
            "scoring": asdict(scoring),
        }
        write_note(run.store, topic, note)
        return scoring


def _of_own_bags(predictor: Predictor, request: PredictRequest) -> PredictResult:
    """A bag that awaits a covariate cannot be scored as yet."""
    catalog = predictor.catalog
    ready = embeddable(catalog, predictor.model.space.encoder)
    rows = ready[~catalog.labelled[ready]] if request.unlabelled else ready
    return predictor.of_stored(rows, request).result


def _of_files(
    predictor: Predictor, request: PredictRequest, errors: dict[str, str]
) -> PredictResult | None:
    """Score the good files together, since a bag may span several. The others join `errors`."""

    def score(sources: Sequence[Source], output: str | None) -> PredictResult | None:
        if not (good := [source for source in sources if source.name not in errors]):
            return None
        return predictor.of_files(replace(request, sources=good, output=output)).result

    try:
        return score(request.sources, request.output)
    except InputError:
        for source in request.sources:
            try:
                score([source], None)
            except InputError as error:
                errors[source.name] = str(error)
    return score(request.sources, request.output)


def _as_json(options: ReadOptions) -> dict[str, Any]:
    """Leave out the unset options that release 0.1.0 lacked, so that its fingerprints hold."""

    def is_set(key: str, value: object) -> bool:
        return bool(value != getattr(ReadOptions, key))

    items = list(vars(options).items())
    cut = list(vars(options)).index("group")
    return dict(items[:cut]) | {key: str(value) for key, value in items[cut:] if is_set(key, value)}


def _stamps(location: str | None) -> list[str]:
    return [source.stamp for source in expand([location] if location else [], allow_empty=True)]
