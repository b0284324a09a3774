"""Linked Zarr stores: making their links, and checking that the stores have not changed."""
