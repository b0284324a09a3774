"""Results as a few lines of text, which the commands print and the flows publish."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from distreg_dask.errors import counted, in_bytes, listing

if TYPE_CHECKING:  # Importing these at run time would slow down every command's `--help`.
    from distreg_dask.artifacts.history import Entry, History
    from distreg_dask.pipeline.embed.update import EmbedResult
    from distreg_dask.pipeline.explain.driver import ExplainResult
    from distreg_dask.pipeline.fit.driver import FitResult
    from distreg_dask.pipeline.fit.dry_run import Forecast
    from distreg_dask.pipeline.ingest.add_remove import AddResult
    from distreg_dask.pipeline.predict.results import PredictResult
    from distreg_dask.refresh import Candidate, Decision, Refresh, Review, Scoring

_LISTED_COLUMNS = 8


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return an indented line for each row of cells, padded so that the columns line up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def describe_addition(result: AddResult, dry_run: bool = False) -> list[str]:
    """Describe the columns' roles and the bags that `add` or `remove` changed."""
    kinds = ("added", "replaced", "unchanged", "removed", "relabelled", "repaired")
    counts = ", ".join(f"{count:,} {kind}" for kind in kinds if (count := getattr(result, kind)))
    total = counted(result.n_bags, "bag")
    state = (
        f"Nothing was written; the study would have {total}."
        if dry_run
        else f"The study has {total}."
    )
    if result.waiting:
        state += f" Of those, {result.waiting:,} wait for a window to close or for more points."
    return [
        *(f"  {line}" for line in result.roles),
        *_describe_skipped_files(result.skipped_files),
        f"{f'Bags: {counts}' if counts else 'No bag changed'}. {state}",
    ]


def describe_embedding(result: EmbedResult) -> list[str]:
    """Describe the bags that `embed` has embedded, their vectors, and where those are."""
    new, width = result.computed["bags_embedded"], sum(result.views.values())
    lines = [f"Embedded {counted(new, 'new bag')}. The study has {result.n_bags:,} embedded."]
    rows = [("encoder", result.encoder)]
    if result.views:
        rows.append(("views", ", ".join(f"{name} ({n:,})" for name, n in result.views.items())))
    lines += align_columns(rows)
    if result.written:
        vectors = f"{counted(result.n_bags, 'vector')} of {counted(width, 'number')}"
        lines.append(f"Wrote {vectors} to {result.output}.")
    elif result.output:
        lines.append(f"{result.output} is up to date.")
    return lines


def describe_fit(result: FitResult) -> list[str]:
    """Describe a fit's resolved settings, the work that it did and its held-out scores."""
    settings, solver, computed = result.settings, result.solver, result.computed
    views = ", ".join(f"{name} × {weight:.3g}" for name, weight in settings["views"].items())
    seconds = ", ".join(f"{stage} {spent:.1f}" for stage, spent in result.seconds.items() if spent)
    scale = f"length scale {settings['length_scale']:.4g}"
    embedded, tiles = counted(computed["bags_embedded"], "bag"), counted(computed["tiles"], "tile")
    computing = f"{tiles} ({settings['precision']}, {settings['gram']})"
    solving = counted(solver["iterations"], "iteration")
    if "patches" in settings:
        computing = f"{computed['patches']:,} of {settings['patches']:,} patches"
        solving = "local, exact on each patch"
    rows = [
        ("views", views),
        ("kernel", f"{settings['kernel']}, {scale}, ridge {settings['ridge']:.3g}"),
        ("computed", f"{embedded}, {computing}"),
        ("solver", f"{solving}, residual {solver['residual']:.1e}"),
    ]
    if shares := [*settings.get("columns", {}).items()][:_LISTED_COLUMNS]:
        listed = [f"{name} {share:.0%}" for name, share in shares if share >= shares[0][1] / 10]
        rows.insert(1, ("columns", ", ".join(listed)))
    if transformed := settings.get("transformed"):
        rows.insert(0, ("heavy tails", listing(transformed)))
    for target, transform in settings.get("target_transform", {}).items():
        rows.insert(0, ("fitted to", f"{transform} of {target}"))
    if settings["landmarks"]:
        rows.append(("approximate", f"on {settings['landmarks']:,} landmarks"))
    if seconds:
        rows.append(("seconds", seconds))
    for target, scores in result.held_out.items():
        rows.append(("held out", f"{target}: {describe_scores(scores)}"))
    headline = "Fitted model {} on {}." if result.created else "Model {} is up to date, on {}."
    return [headline.format(result.model, counted(result.n_bags, "bag")), *align_columns(rows)]


def describe_plan(plan: Forecast) -> list[str]:
    """Describe the memory, disk and time that each stage of a fit is expected to take."""
    settings = ", ".join(f"{key} {value}" for key, value in plan.settings.items() if value)
    rows = [
        (name, in_bytes(stage["memory"]), in_bytes(stage["disk"]), f"{stage['seconds']:,.0f} s")
        for name, stage in plan.stages.items()
    ]
    return [
        f"Plan for {counted(plan.n_bags, 'bag')}: {settings.replace('_', ' ')}.",
        *align_columns([("stage", "memory", "new disk", "rough time"), *rows]),
        *([] if plan.chosen else ["These are for every candidate view; the search keeps a few."]),
    ]


def describe_predictions(result: PredictResult, by: Sequence[str]) -> list[str]:
    """Say where the predictions are, and name the first bags that are flagged."""
    lines = [f"Wrote {counted(result.n_predictions, 'prediction')} to {result.output}."]
    if result.flagged:
        what = (
            "have a subgroup that is an extrapolation" if by else "are unlike any seen in training"
        )
        more = result.n_flagged - len(result.flagged)
        rest = f" and {more:,} more" if more else ""
        lines.append(f"These bags {what}: {listing(result.flagged)}{rest}.")
    return lines


def describe_explanation(result: ExplainResult, by: Sequence[str]) -> list[str]:
    """Say where the influences are, and list the first types or the populations."""
    from distreg_dask.analysis.formatting import share, stability

    rows, bags = counted(result.n_rows, "row"), counted(result.n_bags, "bag")
    lines = [f"Wrote {rows} of influences, from {bags}, to {result.output}."]
    if result.types:
        names = [*result.types[0]][: len(set(by)) + 4]  # The figures of the first target or class.
        cells = [[_cell(row[name]) for name in names] for row in result.types]
        lines += align_columns([names, *cells])
    for target, populations in groupby(result.populations, lambda each: each.target):
        table = [["points", "effect", "influence", "in high bags", "in low bags", "folds"]]
        for each in populations:
            effect = "raises" if each.influence > 0 else "lowers"
            folds = (
                f"{each.folds_found} of {each.folds}, {stability(each.stable)}"
                if each.folds
                else "not tested"
            )
            shares = share(each.share_high), share(each.share_low)
            effect = f"{effect} {'it' if each.of_class is None else each.of_class}"
            table.append([each.name, effect, _cell(each.influence), *shares, folds])
        lines += [f"The populations that move {target}:", *align_columns(table)]
    return [*lines, "Influence describes the model, not a cause."]


def _cell(value: object) -> str:
    return "–" if value is None else f"{value:z.3g}" if isinstance(value, float) else str(value)


def describe_scores(scores: Mapping[str, Any]) -> str:
    """Return one target's main scores on one line, such as ``RMSE 0.21, R² 0.9``."""
    names = {"rmse": "RMSE", "r2": "R²", "accuracy": "accuracy", "auc": "AUC"}
    names |= {"balanced_accuracy": "balanced accuracy", "average_precision": "average precision"}
    return ", ".join(
        f"{name} {scores[key]:.3g}" for key, name in names.items() if scores.get(key) is not None
    )


def describe_refresh(result: Refresh) -> list[str]:
    """Describe a scheduled run: the new bags, the checks, the fit and the predictions."""
    # The run's own list of skipped files includes those that its `add` step skipped.
    lines = [line for line in describe_addition(result.add) if not line.startswith("Skipped ")]
    lines += _describe_skipped_files(result.skipped_files)
    lines += describe_embedding(result.embed) if result.embed else []
    lines += _describe_review(result.review) if result.review else []
    lines += describe_fit(result.fit) if result.fit else ["No model was fitted."]
    lines += _describe_candidate(result.candidate) if result.candidate else []
    lines += [f"Check failed: {breach}" for breach in result.breaches]
    if result.model and (result.fit is None or result.fit.model != result.model):
        lines.append(f"Model {result.model} stays in service.")
    return lines + (_describe_scoring(result.predict) if result.predict else [])


def describe_decision(decision: Decision, accepted: bool) -> list[str]:
    """Describe what `accept` or `reject` did, or that it had nothing to do."""
    if not decision.changed:
        nothing = f"There is nothing to {'accept' if accepted else 'withdraw'}."
        return [nothing, *(decision.notes or ["No breach stands from the last run."])]
    verb = "Accepted" if accepted else "Rejected"
    lines = [f"{verb}: {text}" for text in decision.breaches]
    lines += [f"{verb} {listing(decision.files, 20)}."] if decision.files else []
    lines += describe_addition(decision.add) if decision.add else []
    if decision.candidate and not accepted:
        lines.append(f"Model {decision.candidate} will never enter service.")
    lines += [f"Model {decision.model} is in service."] if decision.model else []
    return lines + decision.notes


def describe_history(history: History) -> list[str]:
    """Describe each run on a line, with its breaches and its output below."""
    if not history.runs:
        return ["No run is recorded. `distreg run` leaves an entry each time."]
    header = ("run", "time (UTC)", "outcome", "in service", "live scores", "came in")
    title, *rows = align_columns([header, *map(_history_row, history.runs)])
    lines = [title]
    for row, entry in zip(rows, history.runs, strict=True):
        details = [*entry.breaches, entry.error, entry.output and f"Wrote {entry.output}."]
        repeated = entry.idle and entry is not history.runs[0]
        lines += [row, *(f"      {text}" for text in details if text and not repeated)]
    return lines


def _history_row(entry: Entry) -> tuple[str, ...]:
    scores = (entry.review or {}).get("scores", {})
    changes = ", ".join(f"{count:,} {kind}" for kind, count in entry.changes.items() if count)
    files = [*map(os.path.basename, entry.files), *[""] * (entry.n_files - len(entry.files))]
    held = f" (not {entry.fitted})" if entry.fitted not in (None, entry.model) else ""
    return (
        str(entry.run),
        entry.time[:16].replace("T", " "),
        entry.outcome if entry.command == "run" else entry.command,
        f"{entry.model or 'none'}{held}",
        "; ".join(f"{name}: {describe_scores(values)}" for name, values in scores.items()),
        ": ".join(filter(None, [listing(files, 3), changes])) or "nothing",
    )


def _describe_candidate(candidate: Candidate) -> list[str]:
    shifts, ratios = candidate.prediction_shift.items(), candidate.degradation.items()
    rows = [
        *(("shift", f"{name}: {shift:.3g} standard deviations") for name, shift in shifts),
        *(("error", f"{name}: {ratio:.3g} × as large") for name, ratio in ratios),
    ]
    subject = f"Model {candidate.model}{', which is held,' if candidate.held else ''}"
    return [f"{subject} against model {candidate.against}:", *align_columns(rows)]


def _describe_skipped_files(entries: Iterable[Mapping[str, str]]) -> list[str]:
    return [f"Skipped {entry['file']}: {entry['error']}" for entry in entries]


def _describe_review(review: Review) -> list[str]:
    distance = f"{review.distance:.3g} × the usual; {review.unusual:.0%} of the bags are unusual"
    rows = [("scores", f"{name}: {describe_scores(s)}") for name, s in review.scores.items()]
    return [
        f"Model {review.model} on {counted(review.n_new, 'bag')} that it has not seen "
        f"({review.n_labelled:,} labelled):",
        *align_columns([*rows, ("distance", distance)]),
    ]


def _describe_scoring(scoring: Scoring) -> list[str]:
    count = counted(scoring.n_predictions, "prediction")
    if scoring.written:
        flagged = f" ({scoring.n_flagged:,} unusual)" if scoring.n_flagged else ""
        return [f"Wrote {count}{flagged} to {scoring.output}, with model {scoring.model}."]
    if scoring.n_predictions:
        return [f"{scoring.output} is up to date, with {count}."]
    return ["Nothing could be scored."]
