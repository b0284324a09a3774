"""Immutable Zarr objects and numbered manifests."""
