"""The commands that inspect and maintain a study."""

from typing import Annotated, Any

from cyclopts import Parameter

from distreg_dask.cli.flags import ComputeFlags, JsonFlag
from distreg_dask.cli.show import show
from distreg_dask.errors import InputError, counted, in_bytes, listing
from distreg_dask.summaries import align_columns, describe_scores

_MAX_ENTRIES_SHOWN = 5
_MAX_BAGS_NAMED = 50


def status(study: str, /, *, json: JsonFlag = False) -> None:
    """Show a study's bags, versions, models and disk use.

    Parameters
    ----------
    study
        The study's folder or URL.
    """
    state = ComputeFlags().open_study(study).status()

    roles = {
        state.held: " (held by a breach)",
        state.in_service: " (pinned)" if state.pinned else " (in service)",
    }

    def describe_version(entry: dict[str, Any]) -> str:
        changes = ", ".join(f"{count:,} {kind}" for kind, count in entry["change"].items() if count)
        return f"{counted(entry['n_bags'], 'bag')} ({changes or 'no bag changed'})"

    def describe_model(entry: dict[str, Any]) -> str:
        scores = "; ".join(f"{name}: {describe_scores(s)}" for name, s in entry["held_out"].items())
        return f"{counted(entry['n_bags'], 'bag')}, {scores}{roles.get(entry['model'], '')}"

    lines = [
        f"{counted(state.n_bags, 'bag')} ({state.n_labelled:,} labelled), "
        f"{counted(state.n_points, 'point')}"
    ]
    lines += [f"  {line}" for line in state.roles]
    for noun, entries, describe in (
        ("version", state.versions, describe_version),
        ("model", state.models, describe_model),
    ):
        shown = [
            e for e in entries if e in entries[-_MAX_ENTRIES_SHOWN:] or e.get("model", 0) in roles
        ]
        lines.append(f"{counted(len(entries), noun)} kept")
        lines += align_columns(
            [
                (str(e[noun]), e.get("created", ""), "damaged" if "damaged" in e else describe(e))
                for e in shown
            ]
        )
    lines.append(f"{in_bytes(state.disk['total'])} on disk")
    lines += align_columns(
        [
            (name, in_bytes(size))
            for name, size in state.disk.items()
            if size >= state.disk["total"] / 100 and name != "total"
        ]
    )
    show(state, lines, json)


def verify(study: str, /, *, json: JsonFlag = False) -> int:
    """Check every stored byte against its checksum. Exit with 1 if anything is damaged.

    Parameters
    ----------
    study
        The study's folder or URL.
    """
    result = ComputeFlags().open_study(study).verify()
    verdict = "None is damaged." if result.ok else f"{len(result.damaged):,} damaged:"
    lines = [f"Checked {counted(result.checked, 'object')}. {verdict}"]
    for remedy in dict.fromkeys(damage.remedy for damage in result.damaged):
        same_remedy = [damage for damage in result.damaged if damage.remedy == remedy]
        lines += [f"  {damage.key}: {damage.reason}" for damage in same_remedy]
        if bags := [bag for damage in same_remedy for bag in damage.bags]:
            more = "; --json lists them all" if len(bags) > _MAX_BAGS_NAMED else ""
            names = listing(bags, _MAX_BAGS_NAMED)
            state = "have changed" if same_remedy[0].kind == "source" else "are damaged"
            lines.append(f"The points of {counted(len(bags), 'bag')} {state}: {names}{more}.")
        lines.append(remedy)
    show(result, lines, json)
    return 0 if result.ok else 1


def gc(study: str, /, *, keep: int = 3, dry_run: bool = False, json: JsonFlag = False) -> int:
    """Compact a study, and delete what its kept models do not need. A study in use is skipped.

    Parameters
    ----------
    study
        The study's folder or URL.
    keep
        How many of the newest models to keep, besides those in service or held. By default 3.
    dry_run
        Say what would be freed, but change nothing.
    """
    result = ComputeFlags().open_study(study).gc(keep, dry_run=dry_run)
    rows = [
        ("models kept", ", ".join(map(str, result.kept_models))),
        ("models freed", ", ".join(map(str, result.freed_models))),
        ("compacted", ", ".join(f"{n:,} in {kind}" for kind, n in result.compacted.items() if n)),
        ("repaired", listing(result.mended)),
        ("not deleted", listing(result.refused)),
    ]
    lines = [
        f"{'Would free about' if dry_run else 'Freed'} {in_bytes(max(0, result.freed_bytes))}.",
        *align_columns([row for row in rows if row[1]]),
    ]
    show(result, [f"Nothing was freed: {result.busy}."] if result.busy else lines, json)
    return 1 if result.refused else 0


def pin(
    study: str,
    model: int | None = None,
    /,
    *,
    clear: Annotated[bool, Parameter(name=["--clear", "--unpin"])] = False,
    json: JsonFlag = False,
) -> None:
    """Keep one model in service until it is unpinned.

    Parameters
    ----------
    study
        The study's folder or URL.
    model
        The model's number, as `distreg status` shows it.
    clear
        Unpin, so that the last model that passed the checks, or was fitted by hand, is in service.
    """
    if clear == (model is not None):
        raise InputError("Give either a model's number, to pin it, or --clear, to unpin.")
    ComputeFlags().open_study(study).pin(model)
    line = "No model is pinned." if clear else f"Model {model} is pinned, and in service."
    show({"pinned": model}, [line], json)
