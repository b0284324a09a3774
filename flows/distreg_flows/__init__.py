"""Prefect flows over a study."""
