"""The stages that choose settings, solve for the coefficients and calibrate a model."""

from distreg_dask.pipeline.fit.driver import FitResult

__all__ = ["FitResult"]
