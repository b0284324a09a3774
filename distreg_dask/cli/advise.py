"""The command that says what to collect next."""

from collections.abc import Mapping, Sequence
from typing import Any

from distreg_dask.cli.flags import Compute, Fitting, Json, open_configured
from distreg_dask.cli.show import aligned, show


def advise(
    study: str,
    /,
    *,
    fitting: Fitting = Fitting(),
    compute: Compute = Compute(),
    json: Json = False,
) -> None:
    """Say whether more bags or more points would help.

    Parameters
    ----------
    study
        A folder or URL.
    """
    config = fitting.load(compute)
    with open_configured(study, config) as opened:
        advice = opened.advise(config.settings)
    show(advice, [*_table(advice.curve, advice.metric), *advice.sentences], json)


def _table(curve: Sequence[Mapping[str, Any]], metric: str) -> list[str]:
    if not curve:
        return []
    cells = {(c["bags"], c["points"]): f"{c['score']:.3f} ± {c['se']:.3f}" for c in curve}
    counts, sizes = (sorted(set(axis)) for axis in zip(*cells, strict=True))
    header = ["points", *(f"{count:,} bags" for count in counts)]
    rows = [[f"{size:,}", *(cells[count, size] for count in counts)] for size in sizes]
    title = f"Held-out {metric} ± its standard error, by the most points in a bag:"
    return [title, *aligned([header, *rows]), ""]
