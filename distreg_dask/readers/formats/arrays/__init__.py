"""Bags that are held as named arrays: in Zarr, HDF5, a NumPy archive or a `BagArray`.

variables
    One array, decoded as xarray would, and the files that its rows lie in.
arrangement
    Finding out which array is what, and how the points are divided into bags.
collection
    Reading any of those bags, without reading the others.
tables
    Presenting them as a table that tasks can read a portion each of.
stores, hdf5, in_memory
    The readers of Zarr, of HDF5 and of `BagArray`.
elements, cells
    The matrices and frames of stored AnnData, and the table that they make.
"""
