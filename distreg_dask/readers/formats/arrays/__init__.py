"""Bags that are held as named arrays: in a Zarr store, a NumPy archive or a `BagArray`.

variables
    One array, decoded as xarray would, and the files that its rows lie in.
arrangement
    Finding out which array is what, and how the points are divided into bags.
collection
    Reading any of those bags, without reading the others.
tables
    Presenting them as a table that tasks can read a portion each of.
stores, in_memory
    The readers of Zarr and of `BagArray`.
"""
