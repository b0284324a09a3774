"""The commands for a scheduled study: run the Prefect flow, settle breaches, show the record."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from distreg_dask.cli.flags import ComputeFlags, JsonFlag, ModelFlags, open_from_config
from distreg_dask.cli.show import show
from distreg_dask.summaries import describe_decision, describe_history, describe_refresh

if TYPE_CHECKING:
    from distreg_dask.refresh import Refresh

# The flows import the library, so the library must not import them. This one function is looked
# up by name when the command runs.
_LAUNCH_REFRESH = "distreg_flows.launch:launch_refresh"
_ENTRIES_SHOWN = 20


def run(
    config: str,
    /,
    *,
    set: tuple[str, ...] = (),
    compute: ComputeFlags = ComputeFlags(),
    json: JsonFlag = False,
) -> None:
    """Run the Prefect flow: add new files, check, fit and predict.

    Parameters
    ----------
    config
        A TOML file that names the study, its files, and what to fit, check and predict. The run
        is reported to the Prefect server at PREFECT_API_URL, or else to one started on loopback.
    set
        Override a key of the config, as SECTION.KEY=VALUE. Repeat the flag for several.
    """
    loaded = ModelFlags(config=config, set=set).load_config(compute)
    # Prefect takes seconds to load, so a bad location or conflicting cluster settings are found
    # first, by opening the study.
    open_from_config(loaded.study, loaded).close()

    results: list[Refresh] = []
    try:
        resolve_name(_LAUNCH_REFRESH)(loaded, results.append)
    finally:
        # A run that breaches a check raises an error, but it still has a result to print.
        for result in results:
            show(result, describe_refresh(result), json)


def accept(study: str, /, *, append: bool = False, json: JsonFlag = False) -> None:
    """Accept the breaches that the last run found.

    Parameters
    ----------
    study
        The study's folder or URL. A held model enters service, the deliveries in breach are no
        longer checked, and the next run takes in the files that were held.
    append
        Add the rows of the held files to those that they may repeat, and replace none.
    """
    decision = ComputeFlags().open_study(study).accept(append=append)
    show(decision, describe_decision(decision, accepted=True), json)


def reject(study: str, /, *files: str, json: JsonFlag = False) -> None:
    """Withdraw the deliveries that are in breach, or some named ones.

    Parameters
    ----------
    study
        The study's folder or URL. What the deliveries displaced is restored, and a held model
        never enters service.
    files
        Withdraw the latest delivery under each of these names instead, in breach or not.
    """
    decision = ComputeFlags().open_study(study).reject(files)
    show(decision, describe_decision(decision, accepted=False), json)


def history(study: str, /, *, last: int | None = None, json: JsonFlag = False) -> None:
    """Show each run: what came in, the scores, the breaches and the model.

    Parameters
    ----------
    study
        The study's folder or URL.
    last
        How many of the newest entries to show. By default 20 or, with --json, all of them.
    """
    count = _ENTRIES_SHOWN if last is None and not json else last
    record = ComputeFlags().open_study(study).history(count)
    show(record, describe_history(record), json)
