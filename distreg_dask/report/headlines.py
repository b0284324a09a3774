"""The plots that can be drawn from a stored model alone, for the artifacts of a scheduled run."""

from distreg_dask.artifacts import catalogs, models
from distreg_dask.artifacts.models import Model
from distreg_dask.pipeline.run import Run
from distreg_dask.report import plots
from distreg_dask.report.held_out import held_out_predictions

MAX_TARGETS = 6  # Only the first targets are plotted, here and in the report.


def headline_plots(run: Run, model: Model) -> dict[str, bytes]:
    """Draw a stored model's held-out predictions and its solver's convergence.

    No bag is read or embedded.

    Parameters
    ----------
    run : Run
        A run on the study that holds the model.
    model : Model
        One of the study's numbered models.

    Returns
    -------
    dict of str to bytes
        PNG pictures by title.
    """
    pictures = {}
    for entry in held_out_predictions(model, catalogs.load(run.store))[:MAX_TARGETS]:
        kind = "Confusion matrix" if entry.target.classes else "Predicted against actual"
        pictures[f"{kind}: {entry.target.name}"] = entry.plot()
    if history := models.summary(run.store, model.number)["solver"]["history"]:
        pictures["Solver convergence"] = plots.convergence(history)
    return pictures
