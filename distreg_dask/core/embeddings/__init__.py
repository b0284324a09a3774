"""The embeddings: maps from bags to a Hilbert space, built in or from an installed package."""

from importlib.metadata import entry_points

from distreg_dask.core.embeddings.base import BaseEmbedding
from distreg_dask.core.embeddings.exact import ExactMeanEmbedding
from distreg_dask.core.embeddings.mean import MeanEmbedding
from distreg_dask.core.embeddings.protocol import Embedding, Sample, State
from distreg_dask.core.embeddings.sinkhorn import Sinkhorn
from distreg_dask.core.embeddings.sliced import SlicedWasserstein
from distreg_dask.core.embeddings.views import Covariates, Location, Shape, Size, Spread
from distreg_dask.core.sinkhorn.failures import UnconvergedBags
from distreg_dask.errors import InputError, suggestion

__all__ = [
    "BUILT_IN",
    "BaseEmbedding",
    "Covariates",
    "Embedding",
    "ExactMeanEmbedding",
    "Location",
    "MeanEmbedding",
    "Sample",
    "Settings",
    "Shape",
    "Sinkhorn",
    "Size",
    "SlicedWasserstein",
    "Spread",
    "State",
    "UnconvergedBags",
    "UnsettledBags",
    "embedding_class",
]

# Earlier releases export these two classes under these names, so the names stay.
Settings = BaseEmbedding
UnsettledBags = UnconvergedBags

ENTRY_POINT_GROUP = "distreg.embeddings"

BUILT_IN: tuple[type[Embedding], ...] = (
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


def embedding_class(name: str) -> type[Embedding]:
    """Return the built-in embedding of that name, or else the one that a package registers."""
    built_in = {embedding.name: embedding for embedding in BUILT_IN}
    if name in built_in:
        return built_in[name]
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        raise InputError(
            f"There is no embedding named {name!r}. "
            f"{suggestion(name, [*built_in, *sorted(plugins.names)])} To use your own, install "
            f"a package that lists it in the entry-point group {ENTRY_POINT_GROUP!r}."
        )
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
