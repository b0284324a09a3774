"""Prefect flows that keep a study up to date, score batches and run an experiment."""
