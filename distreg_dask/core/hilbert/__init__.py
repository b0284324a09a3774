"""Embedded bags, and the distances between them."""

from collections.abc import Mapping

from distreg_dask.core.arrays import Array
from distreg_dask.core.hilbert.coordinates import Coordinates
from distreg_dask.core.hilbert.joint import COORDINATES, Joint
from distreg_dask.core.hilbert.l1 import L1Coordinates
from distreg_dask.core.hilbert.measures import Measures
from distreg_dask.core.hilbert.protocol import Embedded
from distreg_dask.core.hilbert.vectors import Vectors

__all__ = [
    "COORDINATE_ARRAYS",
    "Coordinates",
    "Embedded",
    "Joint",
    "L1Coordinates",
    "Measures",
    "Vectors",
    "embedded_from_arrays",
]

COORDINATE_ARRAYS = [kind.stored_as for kind in COORDINATES]


def embedded_from_arrays(arrays: Mapping[str, Array]) -> Embedded:
    """Rebuild embedded bags of any kind from the result of their ``to_arrays``."""
    for kind in COORDINATES:
        if kind.stored_as in arrays:
            return kind.from_arrays(arrays)
    return Measures.from_arrays(arrays)
