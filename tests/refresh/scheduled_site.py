"""A scheduled study, with its inbox and its config, in one folder."""

import os

from distreg_dask import Study
from distreg_dask.config import Config
from tests.services import deliver, long_table, write_config


def base_names(files):
    return [os.path.basename(file) for file in files]


class Site:
    """A folder with an inbox, a config and a study."""

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "study"
        self.study = Study(self.path, workers=0)

    def run(self, checks, **sections):
        self.config = Config.load(write_config(self.folder, checks=checks, **sections))
        return self.study.refresh(self.config)

    def deliver(self, name, first, count, factor=1, shift=0.0, labelled=True):
        table = long_table(first, count, shift)
        table = table.assign(y=table["y"] * factor) if labelled else table.drop(columns="y")
        return deliver(self.folder, f"inbox/{name}", table)

    def mean_prediction(self):
        return self.study.predict()["y"].mean()
