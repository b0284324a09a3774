"""The few pictures that cost nothing but drawing."""

from distreg_dask.artifacts import catalogs, models
from distreg_dask.artifacts.models import Model
from distreg_dask.pipeline.run import Run
from distreg_dask.report import plots
from distreg_dask.report.held_out import held_out

MOST_TARGETS = 6


def headline_plots(run: Run, model: Model) -> dict[str, bytes]:
    """PNG pictures by title, from what a numbered model stores: no bag is read or embedded."""
    pictures = {}
    for entry in held_out(model, catalogs.load(run.store))[:MOST_TARGETS]:
        kind = "Confusion matrix" if entry.target.classes else "Predicted against actual"
        pictures[f"{kind}: {entry.target.name}"] = entry.plot()
    if history := models.summary(run.store, model.number)["solver"]["history"]:
        pictures["Solver convergence"] = plots.convergence(history)
    return pictures
