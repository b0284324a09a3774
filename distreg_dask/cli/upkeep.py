"""The commands that look after a study."""

from typing import Any

from distreg_dask.cli.flags import Compute, Json
from distreg_dask.cli.show import aligned, describe_scores, show
from distreg_dask.errors import counted, in_bytes

_RECENT = 5


def status(study: str, /, *, json: Json = False) -> None:
    """Show a study's bags, versions, models and disk use.

    Parameters
    ----------
    study
        A folder or URL.
    """
    state = Compute().open(study).status()

    def version(entry: dict[str, Any]) -> str:
        changes = ", ".join(f"{count:,} {kind}" for kind, count in entry["change"].items() if count)
        return f"{counted(entry['n_bags'], 'bag')} ({changes or 'no bag changed'})"

    def model(entry: dict[str, Any]) -> str:
        scores = "; ".join(f"{name}: {describe_scores(s)}" for name, s in entry["held_out"].items())
        role = " (pinned)" if state.pinned else " (in service)"
        return f"{counted(entry['n_bags'], 'bag')}, {scores}{role * (entry['model'] == state.in_service)}"

    lines = [
        f"{counted(state.n_bags, 'bag')} ({state.n_labelled:,} labelled), "
        f"{counted(state.n_points, 'point')}"
    ]
    lines += [f"  {line}" for line in state.roles]
    for noun, entries, describe in (
        ("version", state.versions, version),
        ("model", state.models, model),
    ):
        shown = [e for e in entries if e in entries[-_RECENT:] or e.get("model", 0) == state.pinned]
        lines.append(f"{counted(len(entries), noun)} kept")
        lines += aligned(
            [
                (str(e[noun]), e.get("created", ""), "damaged" if "damaged" in e else describe(e))
                for e in shown
            ]
        )
    lines.append(f"{in_bytes(state.disk['total'])} on disk")
    lines += aligned(
        [
            (name, in_bytes(size))
            for name, size in state.disk.items()
            if size >= state.disk["total"] / 100 and name != "total"
        ]
    )
    show(state, lines, json)
