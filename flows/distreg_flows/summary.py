"""A run in a few lines, for the terminal and for Prefect's artifacts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from distreg_dask.cli.show import aligned, describe_addition, describe_fit, describe_scores
from distreg_dask.errors import counted

if TYPE_CHECKING:
    from distreg_dask.refresh import Refresh, Review, Scoring


def describe_refresh(result: Refresh) -> list[str]:
    """What arrived, how the old model did on it, and what was fitted and scored."""
    lines = [line for line in describe_addition(result.add) if not line.startswith("Skipped ")]
    lines += [f"Skipped {entry['file']}: {entry['error']}" for entry in result.skipped_files]
    lines += _describe_review(result.review) if result.review else []
    lines += [f"Check failed: {breach}" for breach in result.breaches]
    lines += describe_fit(result.fit) if result.fit else ["No model was fitted."]
    if result.model and (result.fit is None or result.fit.model != result.model):
        lines.append(f"Model {result.model} stays in service.")
    return lines + (_describe_scoring(result.predict) if result.predict else [])


def _describe_review(review: Review) -> list[str]:
    distance = f"{review.distance:.3g} × the usual; {review.unusual:.0%} of the bags are unusual"
    rows = [("scores", f"{name}: {describe_scores(s)}") for name, s in review.scores.items()]
    return [
        f"Model {review.model} on {counted(review.n_new, 'bag')} that it has not seen "
        f"({review.n_labelled:,} labelled):",
        *aligned([*rows, ("distance", distance)]),
    ]


def _describe_scoring(scoring: Scoring) -> list[str]:
    count = counted(scoring.n_predictions, "prediction")
    if scoring.written:
        flagged = f" ({scoring.n_flagged:,} unusual)" if scoring.n_flagged else ""
        return [f"Wrote {count}{flagged} to {scoring.output}, with model {scoring.model}."]
    if scoring.n_predictions:
        return [f"{scoring.output} is up to date, with {count}."]
    return ["Nothing could be scored."]
