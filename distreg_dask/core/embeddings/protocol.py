"""The interface of an embedding, and the summary of the training points that it is fitted to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias, runtime_checkable

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.hilbert import Embedded

State: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class Sample:
    """A summary of the encoded training points, which `Embedding.fit` receives.

    The points of all the bags are pooled, with every bag given the same total weight. Nothing in
    the summary depends on the order of rows or bags, or on the scale of the weights.

    Parameters
    ----------
    points : (m, d) float64 array
        A few thousand equally weighted draws in a canonical order, which may repeat points.
    mean, variance : (d,) arrays
        The mean and variance of all the training points, not only of those drawn.
    shift, scale : (d,) arrays
        A point x in the input's units is encoded as ``(x - shift) / scale``.

    Examples
    --------
    distreg builds the sample during a fit. Make one yourself in order to test an embedding:

    >>> import numpy as np
    >>> from distreg_dask import Sample, SlicedWasserstein
    >>> rng = np.random.default_rng(0)
    >>> points = rng.normal(size=(100, 2))
    >>> sample = Sample(points, points.mean(0), points.var(0), np.zeros(2), np.ones(2))
    >>> SlicedWasserstein(n_directions=8).fit(sample, rng)["directions"].shape
    (8, 2)
    """

    points: Array
    mean: Array
    variance: Array
    shift: Array
    scale: Array


@runtime_checkable
class Embedding(Protocol):
    """The interface of a map from bags to a Hilbert space.

    The object holds only settings. `fit` returns whatever it draws or learns as plain arrays, the
    *state*, which distreg stores and passes back to `transform`. A model file records `name` and
    the result of `get_params`, and finds the class again in the entry-point group
    ``distreg.embeddings``.

    Attributes
    ----------
    name : str
        The name under which model files and ``--embedding`` find the class.

    Examples
    --------
    Any class with these members is an embedding. This one takes the maximum of each column:

    >>> import numpy as np
    >>> from distreg_dask import BagTransformer, Embedding
    >>> class Maximum:
    ...     name = "maximum"
    ...
    ...     def get_params(self, deep=True):
    ...         return {}
    ...
    ...     def fit(self, sample, rng):
    ...         return {}
    ...
    ...     def transform(self, bags, state):
    ...         return np.maximum.reduceat(bags.points, bags.offsets[:-1])
    >>> isinstance(Maximum(), Embedding)
    True
    >>> BagTransformer(Maximum(), standardize=False).fit_transform([[1, 4], [3]]).tolist()
    [[4.0], [3.0]]
    """

    name: ClassVar[str]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the settings, which are the constructor's arguments.

        Parameters
        ----------
        deep : bool
            Accepted for scikit-learn's sake. It has no effect.

        Returns
        -------
        dict
            Each setting by name, as a JSON value or an array.
        """

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Check the settings, and choose everything that `transform` needs.

        Parameters
        ----------
        sample : Sample
            A summary of the encoded training points.
        rng : numpy.random.Generator
            The source of all randomness.

        Returns
        -------
        dict of arrays
            The state, as numeric arrays by name.
        """

    def transform(self, bags: BagArray, state: State) -> Array | Embedded:
        """Embed bags. A bag's result must not depend on the other bags.

        Parameters
        ----------
        bags : Bags
            n bags of encoded float64 points, whose weights are positive or None.
        state : dict of arrays
            The result of `fit`.

        Returns
        -------
        (n, D) array or Embedded
            Vectors whose Euclidean distance is the Hilbert distance or, if there are no finite
            vectors, an object that computes the distances.
        """


class Differentiable(Protocol):
    """An `Embedding` that supplies its derivative, so that ``explain`` need not probe it.

    Examples
    --------
    The bag's mean of some function φ of a point has the derivative φ:

    >>> import numpy as np
    >>> class Squares:
    ...     def transform(self, bags, state):
    ...         return np.add.reduceat(bags.shares()[:, None] * bags.points**2, bags.offsets[:-1])
    ...
    ...     def derivative(self, bags, state, gradient, at):
    ...         return np.einsum("pkd,pd->pk", gradient.repeat(at.sizes, axis=0), at.points**2)
    """

    def derivative(self, bags: BagArray, state: State, gradient: Array, at: BagArray) -> Array:
        """Differentiate functions of the embedding, as weight moves towards each of some points.

        Parameters
        ----------
        bags, state
            As for `Embedding.transform`, whose result e has D numbers for each of the n bags.
        gradient : (n, K, D) array
            For each bag, the gradients of K functions of e.
        at : Bags
            For each bag μ, some encoded points x, of which there are P in all. They are its own
            points and any that the embedding did not see, such as those of zero weight.

        Returns
        -------
        (P, K) array
            The products of the gradients with d/dh e((1 − h)μ + h·δₓ) at h = 0. Any constant may
            be added within a bag, since the result is centred.
        """
