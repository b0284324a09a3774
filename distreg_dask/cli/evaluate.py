"""The command that cross-validates a fit."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from distreg_dask.cli.flags import Compute, Fitting, Json, open_configured
from distreg_dask.cli.show import aligned, show
from distreg_dask.errors import counted

if TYPE_CHECKING:
    from distreg_dask.analysis.evaluate import Evaluation
    from distreg_dask.analysis.importance import Importance

_LISTED = 10


def evaluate(
    study: str,
    /,
    *,
    folds: int = 5,
    group: str | None = None,
    split: str | None = None,
    seed: int = 0,
    importance: bool = False,
    output: Annotated[str | None, Parameter(name=["--output", "-o"], metavar="PATH")] = None,
    fitting: Fitting = Fitting(),
    compute: Compute = Compute(),
    json: Json = False,
) -> None:
    """Cross-validate a fit, beside simple baselines.

    Parameters
    ----------
    study
        A folder or URL.
    folds
        How many folds; 5 by default.
    group
        A column with one value per bag. Bags that share a value share a fold.
    split
        A column with one value per bag that names its fold, or marks it train or test.
    seed
        Another seed deals other folds.
    importance
        Also measure how much the model relies on each column and view.
    output
        A .csv or .parquet file for the out-of-fold predictions.
    """
    config = fitting.load(compute)
    with open_configured(study, config) as opened:
        result = opened.evaluate(
            config.settings,
            folds=folds,
            group=group,
            split=split,
            seed=seed,
            importance=importance,
            output=output,
        )
    written = [] if output is None else ["", f"Wrote the out-of-fold predictions to {output}."]
    show(result, [*_describe(result), *written], json)


def _describe(result: "Evaluation") -> list[str]:
    lines = [f"Scored {counted(result.n_bags, 'held-out bag')}, in {result.design}."]
    for target, scores in result.scores.items():
        lines += ["", *_scores(target, scores), result.verdicts[target]]
        if entries := result.importance.get(target):
            lines += ["", "Error added by permuting, as a share of the constant's:"]
            lines += _importance(entries)
    return lines


def _scores(target: str, scores: Mapping[str, Mapping[str, Any]]) -> list[str]:
    from distreg_dask.analysis.wording import METRICS, PREDICTORS, score

    model = scores["model"]
    metrics = [key for key in METRICS if key in model]
    rows = [[PREDICTORS[name], *(score(s, key) for key in metrics)] for name, s in scores.items()]
    lines = aligned([[target, *(METRICS[key] for key in metrics)], *rows])
    if "recall" in model:
        known = {name: share for name, share in model["recall"].items() if share is not None}
        lines.append("  recall: " + ", ".join(f"{k} {share:.0%}" for k, share in known.items()))
    if "coverage" in model:
        lines.append(f"  90% intervals hold {model['coverage']:.0%} of the labels")
    return lines


def _importance(entries: Sequence["Importance"]) -> list[str]:
    from distreg_dask.analysis.wording import estimate

    rows = [["", "", "from another bag", "shuffled in its bag"]]
    for kind in ("column", "covariate", "view"):
        chosen = [entry for entry in entries if entry.kind == kind]
        for entry in chosen[:_LISTED]:
            joint = "" if entry.joint is None else estimate(entry.joint, entry.joint_se)
            rows.append([kind, entry.name, estimate(entry.importance, entry.se), joint])
        if len(chosen) > _LISTED:
            rows.append([kind, f"{len(chosen) - _LISTED} more in --json", "", ""])
    return aligned(rows)
