"""Results on stdout: as JSON, or as a few lines for a person."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from distreg_dask.errors import counted, in_bytes


def show(result: Any, lines: Iterable[str], as_json: bool) -> None:
    """Print a dataclass or a dictionary as JSON, or else the lines that describe it."""
    if as_json:
        print(json.dumps(result if isinstance(result, dict) else asdict(result), indent=2))
    else:
        print("\n".join(lines))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Rows of cells as indented lines, in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def describe_addition(result: Any, dry_run: bool = False) -> list[str]:
    """The lines for an `AddResult`."""
    kinds = ("added", "replaced", "unchanged", "removed", "relabelled", "repaired")
    counts = ", ".join(f"{count:,} {kind}" for kind in kinds if (count := getattr(result, kind)))
    total = counted(result.n_bags, "bag")
    state = (
        f"Nothing was written; the study would have {total}."
        if dry_run
        else f"The study has {total}."
    )
    return [
        *(f"  {line}" for line in result.roles),
        *(f"Skipped {entry['file']}: {entry['error']}" for entry in result.skipped_files),
        f"{f'Bags: {counts}' if counts else 'No bag changed'}. {state}",
    ]


def describe_fit(result: Any) -> list[str]:
    """The lines for a `FitResult`."""
    settings, solver, computed = result.settings, result.solver, result.computed
    views = ", ".join(f"{name} × {weight:.3g}" for name, weight in settings["views"].items())
    seconds = ", ".join(f"{stage} {spent:.1f}" for stage, spent in result.seconds.items() if spent)
    scale = f"length scale {settings['length_scale']:.4g}"
    embedded, tiles = counted(computed["bags_embedded"], "bag"), counted(computed["tiles"], "tile")
    rows = [
        ("views", views),
        ("kernel", f"{settings['kernel']}, {scale}, ridge {settings['ridge']:.3g}"),
        ("computed", f"{embedded}, {tiles} ({settings['precision']}, {settings['gram']})"),
        (
            "solver",
            f"{counted(solver['iterations'], 'iteration')}, residual {solver['residual']:.1e}",
        ),
        *(
            [("approximate", f"on {settings['landmarks']:,} landmarks")]
            if solver["approximate"]
            else []
        ),
        *([("seconds", seconds)] if seconds else []),
        *(
            ("held out", f"{name}: {describe_scores(scores)}")
            for name, scores in result.held_out.items()
        ),
    ]
    verb = "Fitted model {} on {}." if result.created else "Model {} is up to date, on {}."
    return [verb.format(result.model, counted(result.n_bags, "bag")), *aligned(rows)]


def describe_plan(plan: Any) -> list[str]:
    """The lines for a `Forecast`."""
    settings = ", ".join(f"{key} {value}" for key, value in plan.settings.items() if value)
    rows = [
        (name, in_bytes(stage["memory"]), in_bytes(stage["disk"]), f"{stage['seconds']:,.0f} s")
        for name, stage in plan.stages.items()
    ]
    return [
        f"Plan for {counted(plan.n_bags, 'bag')}: {settings.replace('_', ' ')}.",
        *aligned([("stage", "memory", "new disk", "about"), *rows]),
        *([] if plan.chosen else ["These are for every candidate view; the search keeps a few."]),
    ]


def describe_scores(scores: Mapping[str, Any]) -> str:
    """The headline scores of one target."""
    names = {"rmse": "RMSE", "r2": "R²", "accuracy": "accuracy", "auc": "AUC"}
    return ", ".join(
        f"{name} {scores[key]:.3g}" for key, name in names.items() if scores.get(key) is not None
    )
