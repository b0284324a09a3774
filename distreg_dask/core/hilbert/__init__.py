"""Embedded bags, and the distances between them."""

from collections.abc import Mapping

from distreg_dask.core.arrays import Array
from distreg_dask.core.hilbert.joint import Joint
from distreg_dask.core.hilbert.measures import Measures
from distreg_dask.core.hilbert.protocol import Embedded
from distreg_dask.core.hilbert.vectors import Vectors

__all__ = ["Embedded", "Joint", "Measures", "Vectors", "embedded_from_arrays"]


def embedded_from_arrays(arrays: Mapping[str, Array]) -> Embedded:
    """Rebuild `Vectors` or `Measures` from the result of its ``to_arrays``."""
    return Vectors.from_arrays(arrays) if "values" in arrays else Measures.from_arrays(arrays)
