"""The command that says whether to collect more bags or more points."""

from collections.abc import Mapping, Sequence
from typing import Any

from distreg_dask.cli.flags import ComputeFlags, JsonFlag, ModelFlags, open_from_config
from distreg_dask.cli.show import show
from distreg_dask.summaries import align_columns


def advise(
    study: str,
    /,
    *,
    model_flags: ModelFlags = ModelFlags(),
    compute: ComputeFlags = ComputeFlags(),
    json: JsonFlag = False,
) -> None:
    """Say whether more bags or more points would help.

    Parameters
    ----------
    study
        The study's folder or URL.
    """
    config = model_flags.load_config(compute)
    with open_from_config(study, config) as opened:
        advice = opened.advise(config.settings)
    show(advice, [*_describe_curve(advice.curve, advice.metric), *advice.sentences], json)


def _describe_curve(curve: Sequence[Mapping[str, Any]], metric: str) -> list[str]:
    """Lay out the learning curve as a table, with a row per bag size and a column per count."""
    if not curve:
        return []
    cells = {(c["bags"], c["points"]): f"{c['score']:.3f} ± {c['se']:.3f}" for c in curve}
    counts, sizes = (sorted(set(axis)) for axis in zip(*cells, strict=True))
    header = ["points", *(f"{count:,} bags" for count in counts)]
    rows = [[f"{size:,}", *(cells[count, size] for count in counts)] for size in sizes]
    title = f"Held-out {metric} ± its standard error, by the maximum number of points per bag:"
    return [title, *align_columns([header, *rows]), ""]
