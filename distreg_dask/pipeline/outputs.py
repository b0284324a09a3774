"""What the stages that write an output share: checking its place, and telling if it changed."""

import os
from contextlib import AbstractContextManager

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import FOLDERS
from distreg_dask.errors import InputError, without_secrets
from distreg_dask.output.files import output_kind
from distreg_dask.output.folders import OutputFolder, claim_folder, folder_stamp
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import expand
from distreg_storage import ZarrStore


def claim_output(run: Run, location: str) -> AbstractContextManager[OutputFolder]:
    """Claim an output folder, unless it is among the study's own, where ``gc`` would delete it."""
    if isinstance(run.store, ZarrStore) and f"{full_name(location)}/".startswith(
        tuple(f"{run.store.files.root}/{folder}/" for folder in FOLDERS)
    ):
        raise InputError(f"{location} is a folder of the study itself. Choose another name.")
    return claim_folder(location, run.note)


def refuse_added_file(catalog: Catalog, location: str) -> None:
    """Refuse an output that would overwrite a file that is as it was when it was added."""
    files = catalog.sources
    stamps = files["stamp"][files["name"] == full_name(location)]
    if len(stamps) and set(stamps).intersection(output_stamp(location)):
        raise InputError(
            f"{without_secrets(location)} is a file that was added to the study. Give the output "
            "another name."
        )


def output_stamp(location: str) -> list[str]:
    """Return texts that change whenever an output is written, altered or deleted."""
    if output_kind(location, zarr=True) != "file":
        return [folder_stamp(location)]
    return [source.stamp for source in expand([location], allow_empty=True)]


def full_name(location: str) -> str:
    """Return the name that a `Source` at a path or URL would have."""
    place = location.removeprefix("file://")
    if "://" in place:
        return without_secrets(place).rstrip("/")
    return os.path.abspath(os.path.expanduser(place))
