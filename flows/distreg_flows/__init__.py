"""Prefect flows that keep a study up to date, score batches and run an experiment.

`flows` has those, and `tasks` has the stages for flows of your own.
"""
