"""One self-contained HTML page about a study and a model."""

from distreg_dask.report.headlines import headline_plots
from distreg_dask.report.page import write_backtest, write_report

__all__ = ["headline_plots", "write_backtest", "write_report"]
