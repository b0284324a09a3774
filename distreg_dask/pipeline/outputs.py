"""What the stages that write an output share: claiming its folder, and telling if it changed."""

import os
from contextlib import AbstractContextManager

from distreg_dask.artifacts.keys import FOLDERS
from distreg_dask.errors import InputError
from distreg_dask.output.files import output_kind
from distreg_dask.output.folders import OutputFolder, claim_folder, folder_stamp
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import expand
from distreg_storage import ZarrStore


def claim_output(run: Run, location: str) -> AbstractContextManager[OutputFolder]:
    """Claim an output folder, unless it is among the study's own, where ``gc`` would delete it."""
    place = location.removeprefix("file://")
    place = place if "://" in place else os.path.abspath(os.path.expanduser(place))
    if isinstance(run.store, ZarrStore) and f"{place}/".startswith(
        tuple(f"{run.store.files.root}/{folder}/" for folder in FOLDERS)
    ):
        raise InputError(f"{location} is a folder of the study itself. Choose another name.")
    return claim_folder(location, run.note)


def output_stamp(location: str) -> list[str]:
    """Return texts that change whenever an output is written, altered or deleted."""
    if output_kind(location, zarr=True) != "file":
        return [folder_stamp(location)]
    return [source.stamp for source in expand([location], allow_empty=True)]
