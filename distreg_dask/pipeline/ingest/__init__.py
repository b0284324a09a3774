"""The stage that turns files into shards and a new version of the data."""

from distreg_dask.pipeline.ingest.add_remove import AddResult

__all__ = ["AddResult"]
