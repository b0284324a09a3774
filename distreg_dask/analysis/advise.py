"""Whether a study would gain more from more bags or from more points."""

from functools import partial

import numpy as np

from distreg_dask.core.advice import Advice
from distreg_dask.pipeline import catalog as catalogs
from distreg_dask.pipeline.advice import measure
from distreg_dask.pipeline.fit import labels_of
from distreg_dask.pipeline.healing import healing
from distreg_dask.pipeline.run import Run
from distreg_dask.pipeline.survey import survey
from distreg_dask.settings import Settings

__all__ = ["Advice", "advise"]


def advise(run: Run, settings: Settings) -> Advice:
    """Measure the newest version of the data. No model is made, and no choice is frozen."""
    catalog = catalogs.load(run.store)
    labels = labels_of(catalog, settings)
    labelled = np.flatnonzero(labels.labelled)

    def work() -> Advice:
        encoder = run.stage("survey", partial(survey, run, catalog, labelled, settings.embedding))
        return run.stage("advise", partial(measure, run, catalog, labels, settings, encoder))

    return healing(run, work)
