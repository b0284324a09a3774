"""The embeddings: maps from bags to a Hilbert space, built in or from an installed package."""

from collections.abc import Sequence
from importlib.metadata import entry_points

from distreg_dask.core.embeddings.base import BaseEmbedding
from distreg_dask.core.embeddings.exact import ExactMeanEmbedding
from distreg_dask.core.embeddings.marginal import Aggregates, ColumnSummaries, MarginalWasserstein
from distreg_dask.core.embeddings.mean import MeanEmbedding
from distreg_dask.core.embeddings.protocol import Differentiable, Embedding, Sample, State
from distreg_dask.core.embeddings.sinkhorn import Sinkhorn
from distreg_dask.core.embeddings.sliced import SlicedW1, SlicedWasserstein
from distreg_dask.core.embeddings.views import Covariates, Location, Shape, Size, Spread
from distreg_dask.core.sinkhorn.failures import UnconvergedBags
from distreg_dask.errors import InputError, suggestion

__all__ = [
    "BUILT_IN",
    "RESERVED",
    "Aggregates",
    "BaseEmbedding",
    "ColumnSummaries",
    "Covariates",
    "Differentiable",
    "Embedding",
    "ExactMeanEmbedding",
    "Location",
    "MarginalWasserstein",
    "MeanEmbedding",
    "Sample",
    "Settings",
    "Shape",
    "Sinkhorn",
    "Size",
    "SlicedW1",
    "SlicedWasserstein",
    "Spread",
    "State",
    "UnconvergedBags",
    "UnsettledBags",
    "built_in_class",
    "embedding_class",
    "stored_class",
]

# Earlier releases export these two classes under these names, so the names stay.
Settings = BaseEmbedding
UnsettledBags = UnconvergedBags

ENTRY_POINT_GROUP = "distreg.embeddings"

# No embedding of a user may have one of these names.
RESERVED: tuple[type[Embedding], ...] = (
    SlicedWasserstein,
    Sinkhorn,
    MeanEmbedding,
    ExactMeanEmbedding,
    Location,
    Spread,
    Shape,
    Size,
    Covariates,
)
# Users were free to take the other names before these were built in, and so they still are.
BUILT_IN: tuple[type[Embedding], ...] = (
    *RESERVED,
    SlicedW1,
    MarginalWasserstein,
    Aggregates,
    ColumnSummaries,
)


def built_in_class(name: str) -> type[Embedding]:
    """Return the built-in embedding of that name, whatever packages are installed."""
    for embedding in BUILT_IN:
        if embedding.name == name:
            return embedding
    raise InputError(f"There is no built-in embedding named {name!r}. Upgrade distreg.")


def embedding_class(name: str) -> type[Embedding]:
    """Return the embedding that a user names: one that a package registers, or one of ours."""
    if found := _find(name, BUILT_IN):
        return found
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    names = [*(embedding.name for embedding in BUILT_IN), *sorted(plugins.names)]
    raise InputError(
        f"There is no embedding named {name!r}. {suggestion(name, names)} To use your own, "
        f"install a package that lists it in the entry-point group {ENTRY_POINT_GROUP!r}."
    )


def stored_class(name: str) -> type[Embedding]:
    """Return the embedding that a stored encoder names, for which no other can stand in."""
    if found := _find(name, RESERVED):
        return found
    raise InputError(
        f"The model needs an embedding of your own, but there is no embedding named {name!r} "
        f"here. Install the package that lists it in the entry-point group {ENTRY_POINT_GROUP!r}."
    )


def _find(name: str, among: Sequence[type[Embedding]]) -> type[Embedding] | None:
    """Return the embedding of that name: one that a package registers, or one `among` ours."""
    built_in = {embedding.name: embedding for embedding in among}
    if built_in.get(name) in RESERVED:
        return built_in[name]
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        return built_in.get(name)
    entry = f"The entry point {name!r} ({plugins[name].value})"
    try:
        plugin: type[Embedding] = plugins[name].load()
    except (ImportError, AttributeError) as error:
        raise InputError(f"{entry} cannot be loaded: {error}. Reinstall its package.") from error
    methods = all(hasattr(plugin, method) for method in ("get_params", "fit", "transform"))
    if not methods or getattr(plugin, "name", None) != name:
        raise InputError(
            f"{entry} is not an embedding. Point it at a class that has name = {name!r} and the "
            "methods get_params, fit and transform."
        )
    return plugin
