"""What the estimators and the transformer share: nested parameters, tags and pickling.

A pickle names the module of every class in it, so it would break whenever an internal module
moved. An estimator therefore pickles plain data: built-in embeddings by name, and what it has
fitted in the form that model files use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import UNUSED

from distreg_dask.artifacts import records
from distreg_dask.core.embeddings import BUILT_IN, Embedding, built_in_class, embedding_class
from distreg_dask.core.encoder import Encoder
from distreg_dask.errors import InputError

Method = TypeVar("Method", bound=Callable[..., Any])

# The key of a pickled state that stands in for the `embedding` parameter.
_PACKED_EMBEDDING = "_packed_embedding"


def accepts_x(method: Method) -> Method:
    """Let a method whose first argument is ``bags`` take it as ``X``, as in scikit-learn."""

    @wraps(method)
    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
        first = [keywords.pop("X")] if "X" in keywords else []
        if first and (arguments or "bags" in keywords):
            raise TypeError(f"{method.__name__}() was given its bags twice: X is their other name.")
        return method(self, *first, *arguments, **keywords)

    return cast(Method, wrapper)


class BagEstimator(BaseEstimator):  # type: ignore[misc]
    """The base of scikit-learn estimators whose samples are bags."""

    embedding: Any

    # scikit-learn would take any argument that is not called X or y for metadata.
    __metadata_request__fit: ClassVar[dict[str, Any]] = {"bags": UNUSED}

    def set_params(self, **parameters: Any) -> Self:
        """Set the estimator's parameters, and those of its embedding.

        Parameters
        ----------
        **parameters
            As in scikit-learn. ``embedding__<argument>`` sets an argument of the embedding, even
            if the embedding was given by name.

        Returns
        -------
        self

        Examples
        --------
        >>> from distreg_dask import DistributionRegressor
        >>> model = DistributionRegressor("sliced").set_params(embedding__n_directions=4)
        >>> model.embedding.n_directions
        4
        """
        name = parameters.get("embedding", self.embedding)
        if isinstance(name, str) and any(key.startswith("embedding__") for key in parameters):
            if name == "auto":
                raise InputError(
                    "The embedding 'auto' has no arguments. Name one, such as 'sliced'."
                )
            parameters["embedding"] = embedding_class(name)()
        super().set_params(**parameters)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        state[_PACKED_EMBEDDING] = _pack_embedding(state.pop("embedding"))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if _PACKED_EMBEDDING in state:  # Release 0.1.0 pickled the parameter as it was.
            state["embedding"] = _unpack_embedding(state.pop(_PACKED_EMBEDDING))
        super().__setstate__(state)


def as_seed(random_state: Any) -> Any:
    """Draw an integer seed if `random_state` is None or a ``RandomState``, or else return it."""
    if random_state is None:
        random_state = np.random.RandomState()
    if isinstance(random_state, np.random.RandomState):
        return random_state.randint(2**31)
    return random_state


def custom_embeddings(encoder: Encoder) -> list[Embedding]:
    """Return those of an encoder's embeddings that are not built in, to be pickled beside it."""
    embeddings = (view.embedding for view in encoder.views.values())
    return [embedding for embedding in embeddings if type(embedding) not in BUILT_IN]


def register_embeddings(embeddings: Iterable[Embedding]) -> None:
    """Make the classes of unpickled embeddings known to this process.

    A stored encoder refers to its embeddings by name. A new process, such as one of joblib's
    workers, could not otherwise find a user's class that no package registers.
    """
    for embedding in embeddings:
        records.describe_embedding(embedding)


def _pack_embedding(embedding: Any) -> dict[str, Any]:
    """Give a built-in embedding as its name and arguments, and leave anything else to pickle."""
    if type(embedding) in BUILT_IN:
        return {"name": embedding.name, "arguments": embedding.get_params(deep=False)}
    return {"object": embedding}


def _unpack_embedding(packed: dict[str, Any]) -> Any:
    if "object" in packed:
        return packed["object"]
    return built_in_class(packed["name"])(**packed["arguments"])
