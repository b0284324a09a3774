"""The command that cross-validates a fit."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from distreg_dask.cli.flags import ComputeFlags, JsonFlag, ModelFlags, open_from_config
from distreg_dask.cli.show import show
from distreg_dask.errors import counted
from distreg_dask.summaries import align_columns

if TYPE_CHECKING:
    from distreg_dask.analysis.evaluate import Evaluation
    from distreg_dask.analysis.importance import Importance

_MAX_IMPORTANCE_ROWS = 10
_BAR_WIDTH = 30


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
    backtest: bool = False,
    horizon: str | None = None,
    gap: str | None = None,
    plot: Annotated[str | None, Parameter(metavar="PATH")] = None,
    model_flags: ModelFlags = ModelFlags(),
    compute: ComputeFlags = ComputeFlags(),
    json: JsonFlag = False,
) -> None:
    """Cross-validate a fit, and compare it with baselines.

    Parameters
    ----------
    study
        The study's folder or URL.
    folds
        The number of folds. By default 5.
    group
        A column with one value per bag. Bags with the same value go into the same fold.
    split
        A column with one value per bag that names its fold, or marks it train or test.
    seed
        The random seed that assigns bags to folds. By default 0.
    importance
        Also measure how much the model relies on each column and view.
    output
        A .csv or .parquet file for the out-of-fold predictions.
    backtest
        Predict each fold from earlier bags only. A study with times does so by default.
    horizon
        The time that each fold of a backtest spans, such as 60d. By default the folds share the
        later half of the bags.
    gap
        The time that is left unused before each fold of a backtest, such as 1d.
    plot
        A .png file for a backtest's error over time.
    """
    config = model_flags.load_config(compute)
    with open_from_config(study, config) as opened:
        result = opened.evaluate(
            config.settings,
            folds=folds,
            group=group,
            split=split,
            seed=seed,
            importance=importance,
            output=output,
            backtest=backtest,
            horizon=horizon,
            gap=gap,
            plot=plot,
        )
    written = [] if output is None else ["", f"Wrote the out-of-fold predictions to {output}."]
    written += [] if plot is None else [f"Drew the error over time in {plot}."]
    show(result, [*_describe_evaluation(result), *written], json)


def _describe_evaluation(result: "Evaluation") -> list[str]:
    lines = [f"Scored {counted(result.n_bags, 'held-out bag')}, in {result.design}."]
    for target, scores in result.scores.items():
        lines += ["", *_describe_scores(target, scores), result.verdicts[target]]
        if periods := result.over_time.get(target):
            lines += ["", "Error over time:", *_describe_periods(periods)]
        if entries := result.importance.get(target):
            lines += ["", "Error added by permuting, as a share of a constant prediction's error:"]
            lines += _describe_importance(entries)
    return lines


def _describe_scores(target: str, scores: Mapping[str, Mapping[str, Any]]) -> list[str]:
    from distreg_dask.analysis.formatting import METRICS, PREDICTORS, score

    model = scores["model"]
    metrics = [key for key in METRICS if key in model]
    rows = [[PREDICTORS[name], *(score(s, key) for key in metrics)] for name, s in scores.items()]
    lines = align_columns([[target, *(METRICS[key] for key in metrics)], *rows])
    if "recall" in model:
        known = {name: share for name, share in model["recall"].items() if share is not None}
        lines.append("  recall: " + ", ".join(f"{k} {share:.0%}" for k, share in known.items()))
    if "coverage" in model:
        lines.append(f"  90% intervals cover {model['coverage']:.0%} of the labels")
    return lines


def _describe_periods(periods: Sequence[Mapping[str, Any]]) -> list[str]:
    from distreg_dask.analysis.formatting import decimals_for, estimate

    largest = max(period["error"]["model"] for period in periods)
    rows = [["from", "bags", "constant", "model", ""]]
    for period in periods:
        errors = [period["error"][name] for name in ("constant", "model")]
        numbers = (estimate(error, decimals=decimals_for(largest)) for error in errors)
        bar = "#" * round(_BAR_WIDTH * errors[1] / (largest or 1))
        rows.append([period["start"], f"{period['n_bags']:,}", *numbers, bar])
    return align_columns(rows)


def _describe_importance(entries: Sequence["Importance"]) -> list[str]:
    from distreg_dask.analysis.formatting import estimate

    rows = [["", "", "from another bag", "shuffled in its bag"]]
    for kind in ("column", "covariate", "view"):
        chosen = [entry for entry in entries if entry.kind == kind]
        for entry in chosen[:_MAX_IMPORTANCE_ROWS]:
            joint = "" if entry.joint is None else estimate(entry.joint, entry.joint_se)
            rows.append([kind, entry.name, estimate(entry.importance, entry.se), joint])
        if len(chosen) > _MAX_IMPORTANCE_ROWS:
            rows.append([kind, f"{len(chosen) - _MAX_IMPORTANCE_ROWS} more in --json", "", ""])
    return align_columns(rows)
