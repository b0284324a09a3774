"""`Bags`: the core's ragged array of bags, with constructors that check what users give."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from distreg_dask.core.bags import BagArray
from distreg_dask.readers import memory


class Bags(BagArray):
    """Bags of weighted points, with their ids, text columns and covariates."""

    @classmethod
    def from_arrays(
        cls,
        arrays: Iterable[Any],
        weights: Iterable[Any] | None = None,
        ids: Iterable[Any] | None = None,
        covariates: Any = None,
    ) -> Bags:
        """Bags from one (N_i, d) array each; a 1-D array is N_i points on a line.

        `weights` has one (N_i,) array per bag. `ids` defaults to "0", "1", …. `covariates` is a
        frame or a mapping of columns, with a row per bag.
        """
        return cls(**vars(memory.bags_from_arrays(arrays, weights, ids, covariates)))

    @classmethod
    def from_frame(
        cls, frame: Any, bag: str = "bag", weight: str | None = None, **options: Any
    ) -> Bags:
        """Bags from a long table with a row per point, in order of first appearance.

        `options` are those of `Study.add`, such as ``features``, ``ignore`` and ``covariate``.
        """
        return cls(**vars(memory.bags_from_frame(frame, bag=bag, weight=weight, **options)))

    @classmethod
    def from_images(cls, stack: Any, ids: Iterable[Any] | None = None) -> Bags:
        """One bag per image of an (n, height, width) stack: intensities weigh the pixels."""
        return cls(**vars(memory.bags_from_images(stack, ids)))
