"""The command that runs the Prefect flow."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from distreg_dask.cli.flags import ComputeFlags, JsonFlag, ModelFlags, open_from_config
from distreg_dask.cli.show import show
from distreg_dask.summaries import describe_refresh

if TYPE_CHECKING:
    from distreg_dask.refresh import Refresh

# The flows import the library, so the library must not import them. This one function is looked
# up by name when the command runs.
_LAUNCH_REFRESH = "distreg_flows.launch:launch_refresh"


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
