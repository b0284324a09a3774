"""The experiments of arXiv:2308.14335, on any executor and resumable cell by cell."""

from distreg_dask.experiments.runner import EXPERIMENTS, ExperimentResult, run_experiment

__all__ = ["EXPERIMENTS", "ExperimentResult", "run_experiment"]
