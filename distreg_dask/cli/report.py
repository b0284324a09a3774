"""The command that writes the report."""

from distreg_dask.cli.flags import ComputeFlags, JsonFlag, OutputFlag
from distreg_dask.cli.show import show


def report(
    study: str,
    /,
    *,
    output: OutputFlag,
    model: int | None = None,
    compute: ComputeFlags = ComputeFlags(),
    json: JsonFlag = False,
) -> None:
    """Write one HTML page about a study and its model.

    Parameters
    ----------
    study
        The study's folder or URL.
    output
        The .html file to write. It needs no other file, and no network.
    model
        The number of the model to use. By default the one in service.
    """
    with compute.open_study(study) as opened:
        opened.report(output, model)
    show({"output": output}, [f"Wrote the report to {output}."], json)
