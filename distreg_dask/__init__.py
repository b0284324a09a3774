"""Learn from bags: examples that are whole samples of points with one label.

The names below are imported on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distreg_dask.bags import Bags
    from distreg_dask.core.embeddings import (
        Embedding,
        ExactMeanEmbedding,
        MarginalWasserstein,
        MeanEmbedding,
        Sample,
        Sinkhorn,
        SlicedW1,
        SlicedWasserstein,
    )
    from distreg_dask.errors import (
        ConvergenceError,
        DistregError,
        DistregWarning,
        InputError,
        RunError,
    )
    from distreg_dask.estimator import DistributionClassifier, DistributionRegressor
    from distreg_dask.runtime.monitor import Monitor
    from distreg_dask.study import Study
    from distreg_dask.transformer import BagTransformer

__all__ = [
    "BagTransformer",
    "Bags",
    "ConvergenceError",
    "DistregError",
    "DistregWarning",
    "DistributionClassifier",
    "DistributionRegressor",
    "Embedding",
    "ExactMeanEmbedding",
    "InputError",
    "MarginalWasserstein",
    "MeanEmbedding",
    "Monitor",
    "RunError",
    "Sample",
    "Sinkhorn",
    "SlicedW1",
    "SlicedWasserstein",
    "Study",
]

_MODULES = {
    "bags": ["Bags"],
    "core.embeddings": [
        "Embedding",
        "ExactMeanEmbedding",
        "MarginalWasserstein",
        "MeanEmbedding",
        "Sample",
        "Sinkhorn",
        "SlicedW1",
        "SlicedWasserstein",
    ],
    "errors": ["ConvergenceError", "DistregError", "DistregWarning", "InputError", "RunError"],
    "estimator": ["DistributionClassifier", "DistributionRegressor"],
    "runtime.monitor": ["Monitor"],
    "study": ["Study"],
    "transformer": ["BagTransformer"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
