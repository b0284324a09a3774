"""The experiments of arXiv:2308.14335. They run on any executor, and resume after a stop."""

from distreg_dask.experiments.runner import EXPERIMENTS, ExperimentResult, run_experiment

__all__ = ["EXPERIMENTS", "ExperimentResult", "run_experiment"]
