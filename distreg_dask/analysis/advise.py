"""Whether a study would gain more from more bags or from more points."""

from functools import partial

import numpy as np

from distreg_dask.artifacts import catalogs
from distreg_dask.core.metrics.advice import Advice
from distreg_dask.pipeline.embed.encoders import fit_encoder
from distreg_dask.pipeline.fit.inputs import labels_of
from distreg_dask.pipeline.fit.labelling import warn_of_labels
from distreg_dask.pipeline.fit.learning_curves import measure_learning_curves
from distreg_dask.pipeline.ingest.links.checks import require_unchanged
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.settings import Settings

__all__ = ["Advice", "advise"]


def advise(run: Run, settings: Settings) -> Advice:
    """Measure the learning curves of the newest version of the data, and return the advice.

    No model is made, and no choice of settings is frozen.
    """
    catalog = catalogs.load(run.store)
    require_unchanged(run, catalog)
    labels = labels_of(catalog, settings)
    warn_of_labels(run, catalog, labels, settings)
    labelled = np.flatnonzero(labels.labelled)

    def work() -> Advice:
        encoder = run.stage(
            "survey", partial(fit_encoder, run, catalog, labelled, settings.embedding)
        )
        return run.stage(
            "advise", partial(measure_learning_curves, run, catalog, labels, settings, encoder)
        )

    return with_recovery(run, work)
