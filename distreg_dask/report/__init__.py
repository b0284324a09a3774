"""One self-contained HTML page about a study and a model."""

from distreg_dask.report.headlines import headline_plots

__all__ = ["headline_plots"]
