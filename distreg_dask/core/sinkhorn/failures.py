"""What happens when Sinkhorn cannot embed some bags.

Bags are embedded in many tasks. Each task returns its failure rather than raising it, so that the
user gets one error that names the unconverged bags of all the tasks.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, Self, TypeVar

from distreg_dask.core.arrays import Array
from distreg_dask.errors import ConvergenceError, InputError, counted, listing


class UnconvergedBags(ConvergenceError):
    """The Sinkhorn potentials of some bags did not converge.

    Attributes
    ----------
    ids : tuple of str
        The ids of all those bags. The message names the first few.
    epsilon : float
    max_iterations : int
    solver : str
        The settings under which they failed.

    Examples
    --------
    >>> from distreg_dask import BagTransformer, ConvergenceError, Sinkhorn
    >>> embedding = Sinkhorn(epsilon=0.01, reference=[[-1], [0], [1]], max_iterations=1)
    >>> try:
    ...     BagTransformer(embedding).fit_transform([[[0.0]], [[-1.0], [0.5], [2.0], [3.0]]])
    ... except ConvergenceError as error:
    ...     print(error.ids)
    ('1',)
    """

    def __init__(
        self, ids: Iterable[str], epsilon: float, max_iterations: int, solver: str = "newton"
    ) -> None:
        self.ids = tuple(str(name) for name in ids)
        self.epsilon, self.max_iterations, self.solver = epsilon, max_iterations, solver
        message = (
            f"Sinkhorn did not converge for {counted(len(self.ids), 'bag')}: {listing(self.ids)}. "
            f"Raise epsilon (now {epsilon:.3g}) or max_iterations (now {max_iterations})"
        )
        if solver == "pot":
            message += ", or use solver='newton', which needs far fewer iterations than 'pot'"
        super().__init__(f"{message}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.ids, self.epsilon, self.max_iterations, self.solver)


def refuse_bags_too_large_for_pot(
    ids: Array, sizes: Array, max_points: int, n_reference: int
) -> None:
    """Raise `InputError` if a bag has more than the `max_points` points that POT may be given."""
    too_large = sizes > max_points
    if too_large.any():
        raise InputError(
            f"Sinkhorn's solver 'pot' holds a bag's whole cost matrix in memory, so with "
            f"{counted(n_reference, 'reference point')} a bag may have at most "
            f"{counted(max_points, 'point')}. These have up to {sizes.max():,}: "
            f"{listing(ids[too_large])}. Use solver='newton', which has no such limit, or lower "
            "max_points or the number of reference points."
        )


Item = TypeVar("Item")
Result = TypeVar("Result")


def catch_unconverged(work: Callable[[Item], Result], item: Item) -> Result | UnconvergedBags:
    """Return ``work(item)``, or the `UnconvergedBags` that it raises, for `raise_unconverged`."""
    try:
        return work(item)
    except UnconvergedBags as error:
        return error


def raise_unconverged(results: Iterable[Result | UnconvergedBags]) -> Iterator[Result]:
    """Yield the successful results, and then raise one error for all the unconverged bags."""
    errors = []
    for result in results:
        if isinstance(result, UnconvergedBags):
            errors.append(result)
        else:
            yield result
    if errors:
        ids, first = [name for error in errors for name in error.ids], errors[0]
        raise UnconvergedBags(ids, first.epsilon, first.max_iterations, first.solver)


class HasViews(Protocol):
    """The part of an `Encoder` that is needed in order to leave a view out."""

    @property
    def views(self) -> Mapping[str, object]: ...

    def subset(self, view_names: Iterable[str]) -> Self: ...


EncoderLike = TypeVar("EncoderLike", bound=HasViews)


def with_optional_sinkhorn(
    note: Callable[[str], None], work: Callable[[EncoderLike], Result], encoder: EncoderLike
) -> tuple[EncoderLike, Result]:
    """Run `work` on an encoder, and again without the Sinkhorn candidate view if that fails.

    A Sinkhorn embedding that the user named has the view name ``embedding``, and is never left
    out. `note` is called with a message for the user if the view is left out. Returns the encoder
    for which `work` succeeded, and its result.
    """
    try:
        return encoder, work(encoder)
    except (UnconvergedBags, InputError) as error:
        if "sinkhorn" not in encoder.views:
            raise
        encoder = encoder.subset(name for name in encoder.views if name != "sinkhorn")
        result = work(encoder)
        note(f"One candidate view is left out. {error}")
        return encoder, result
