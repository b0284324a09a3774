"""Maintaining a study: freeing space, finding damage, and choosing the model in service."""

from distreg_dask.upkeep.collection import Collection, collect
from distreg_dask.upkeep.pinning import pin
from distreg_dask.upkeep.verification import Damage, Verification, verify

__all__ = ["Collection", "Damage", "Verification", "collect", "pin", "verify"]
