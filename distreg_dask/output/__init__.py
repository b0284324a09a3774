"""Writing results for other programs to read: single `files`, and `folders` that workers fill."""

from distreg_dask.output.files import PathOrUrl, atomic_write, is_parquet, output_kind, write_tables

__all__ = ["PathOrUrl", "atomic_write", "is_parquet", "output_kind", "write_tables"]
