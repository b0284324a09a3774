"""`Bags`: the core's ragged array of bags, with constructors that check the user's input."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Unpack

from distreg_dask.core.bags import BagArray
from distreg_dask.keywords import FrameKeywords, lists_read_options
from distreg_dask.readers import memory


class Bags(BagArray):
    """Bags of weighted points, with their ids, text columns and covariates.

    Make them with `from_arrays`, `from_frame`, `from_anndata` or `from_images`, which check their
    input. An integer index gives one bag's points, and a slice, a mask or an index array gives
    `Bags`.

    Parameters
    ----------
    points : (P, d) float32 or float64 array
        The numeric columns of all the points, one bag after another.
    offsets : (n + 1,) int64 array
        Bag i is ``points[offsets[i]:offsets[i + 1]]``.
    ids : (n,) array of str objects
        The id of each bag.
    weights : (P,) float64 array, optional
        The weight of each point. By default the weights are equal.
    columns : tuple of str
        The names of the numeric columns, if they have any.
    categories, covariates : mapping
        By name, the text columns of the points, and the columns with one value per bag.
    read_as : mapping, optional
        How `from_frame` or `from_anndata` read them. An estimator reads later files in that way.

    Examples
    --------
    >>> from distreg_dask import Bags
    >>> bags = Bags.from_arrays([[[0, 1], [2, 3]], [[4, 5]]])
    >>> bags
    Bags(2 bags, 3 points, 2 columns)
    >>> bags[1]
    array([[4., 5.]])
    """

    @classmethod
    def from_arrays(
        cls,
        arrays: Iterable[Any],
        weights: Iterable[Any] | None = None,
        ids: Iterable[Any] | None = None,
        covariates: Any = None,
    ) -> Bags:
        """Make bags from one array of points each.

        Parameters
        ----------
        arrays : list of (N_i, d) arrays, or an (n, N, d) array
            The points of each bag. A 1-D array is N_i points on a line.
        weights : list of (N_i,) arrays, optional
            The weight of each point. By default the weights are equal.
        ids : list of str, optional
            The id of each bag. By default "0", "1" and so on.
        covariates : data frame or dict of columns, optional
            Values that describe whole bags, with a row per bag.

        Returns
        -------
        Bags

        Examples
        --------
        >>> Bags.from_arrays([[0.1, 0.4], [2.0]], weights=[[1, 3], [1]], ids=["a", "b"]).sizes
        array([2, 1])
        """
        return cls(**vars(memory.bags_from_arrays(arrays, weights, ids, covariates)))

    @classmethod
    @lists_read_options
    def from_frame(
        cls,
        frame: Any,
        bag: str | Sequence[str] | None = "bag",
        weight: str | None = None,
        **options: Unpack[FrameKeywords],
    ) -> Bags:
        """Make bags from a table with a row per point.

        Parameters
        ----------
        frame : data frame
            A pandas or Polars frame, or an Arrow table.
        bag : str or list of str, default "bag"
            The column, or columns, that say which bag a point is in. With a ``window``, None makes
            a bag of each window.
        weight : str, optional
            The column that holds the points' weights.
        **options
            As for `Study.add`, such as ``features``, ``ignore`` and ``covariate``. Bags hold no
            labels, so ``targets`` is refused.

        Returns
        -------
        Bags
            The bags, in the order in which their ids first appear.

        Examples
        --------
        >>> import pandas as pd
        >>> frame = pd.DataFrame({"patient": ["a", "a", "b"], "x": [0.1, 0.4, 2.0]})
        >>> Bags.from_frame(frame, bag="patient").ids.tolist()
        ['a', 'b']
        """
        return cls(**vars(memory.bags_from_frame(frame, bag=bag, weight=weight, **options)))

    @classmethod
    @lists_read_options
    def from_anndata(
        cls,
        adata: Any,
        bag: str | Sequence[str] | None = "bag",
        weight: str | None = None,
        **options: Unpack[FrameKeywords],
    ) -> Bags:
        """Make bags from the cells of an AnnData.

        Parameters
        ----------
        adata : AnnData, str or path
            The object, or an ``.h5ad`` file. The points are the rows of ``X``.
        bag : str or list of str, default "bag"
            The column, or columns, of ``obs`` that say which bag a cell is in.
        weight : str, optional
            The column of ``obs`` that holds the cells' weights.
        **options
            As for `from_frame`. ``layer`` or ``obsm`` takes the points from there instead.

        Returns
        -------
        Bags
            The bags, in the order in which their ids first appear.

        Examples
        --------
        >>> import numpy as np
        >>> from anndata import AnnData
        >>> adata = AnnData(np.ones((3, 2)), obs={"donor": ["a", "a", "b"]})
        >>> Bags.from_anndata(adata, bag="donor")
        Bags(2 bags, 3 points, 2 columns)
        """
        return cls(**vars(memory.bags_from_frame(adata, bag=bag, weight=weight, **options)))

    @classmethod
    def from_images(cls, stack: Any, ids: Iterable[Any] | None = None) -> Bags:
        """Make a bag from each image, with a point at (row, column) for each pixel that is not 0.

        Parameters
        ----------
        stack : (n, height, width) array
            The images. A pixel's intensity is the weight of its point.
        ids : list of str, optional
            The id of each bag. By default "0", "1" and so on.

        Returns
        -------
        Bags

        Examples
        --------
        >>> Bags.from_images([[[0, 5], [1, 0]]]).weights
        array([5., 1.])
        """
        return cls(**vars(memory.bags_from_images(stack, ids)))
