"""The command that writes the report."""

from distreg_dask.cli.flags import Compute, Json, Output
from distreg_dask.cli.show import show


def report(
    study: str,
    /,
    *,
    output: Output,
    model: int | None = None,
    compute: Compute = Compute(),
    json: Json = False,
) -> None:
    """Write one HTML page about a study and its model.

    Parameters
    ----------
    study
        A folder or URL.
    output
        The .html file to write. It needs no other file, and no network.
    model
        A model's number. By default the pinned one, or else the newest.
    """
    with compute.open(study) as opened:
        opened.report(output, model)
    show({"output": output}, [f"Wrote the report to {output}."], json)
