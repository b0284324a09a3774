"""What happens when Sinkhorn does not converge for some bags."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, Self, TypeVar

from distreg_dask.errors import ConvergenceError, InputError, counted, listing


class UnconvergedBags(ConvergenceError):
    """Sinkhorn potentials that stay uncertain. `ids` names their bags."""

    def __init__(self, ids: Iterable[str], epsilon: float, max_iterations: int) -> None:
        self.ids = tuple(str(name) for name in ids)
        self.epsilon, self.max_iterations = epsilon, max_iterations
        super().__init__(
            f"Sinkhorn did not converge for {counted(len(self.ids), 'bag')}: {listing(self.ids)}. "
            f"Raise epsilon (now {epsilon:.3g}) or max_iterations (now {max_iterations})."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.ids, self.epsilon, self.max_iterations)


Item = TypeVar("Item")
Result = TypeVar("Result")


def catch_unconverged(work: Callable[[Item], Result], item: Item) -> Result | UnconvergedBags:
    """``work(item)``, or the error about its unconverged bags, for `raise_unconverged`."""
    try:
        return work(item)
    except UnconvergedBags as error:
        return error


def raise_unconverged(results: Iterable[Result | UnconvergedBags]) -> Iterator[Result]:
    """Yield the results, and then raise one error that counts and names every unsettled bag."""
    errors = []
    for result in results:
        if isinstance(result, UnconvergedBags):
            errors.append(result)
        else:
            yield result
    if errors:
        ids = [name for error in errors for name in error.ids]
        raise UnconvergedBags(ids, errors[0].epsilon, errors[0].max_iterations)


class HasViews(Protocol):
    """The part of an `Encoder` that is needed in order to leave a view out."""

    @property
    def views(self) -> Mapping[str, object]: ...

    def subset(self, view_names: Iterable[str]) -> Self: ...


Candidates = TypeVar("Candidates", bound=HasViews)


def with_optional_sinkhorn(
    note: Callable[[str], None], work: Callable[[Candidates], Result], encoder: Candidates
) -> tuple[Candidates, Result]:
    """Run `work` on an encoder, and again without the Sinkhorn candidate view if that fails.

    A Sinkhorn embedding that the user named has the view name ``embedding``, and is never left
    out. Returns the encoder for which `work` succeeded, and its result.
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
