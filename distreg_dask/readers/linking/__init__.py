"""Reading bags where they lie in a user's Zarr store, as often as they are needed.

reader
    How a linked store is read, and reading some of its bags in that way.
summary
    What is remembered of a range of linked bags, and bringing that up to date.
"""
