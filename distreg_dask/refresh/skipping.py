"""The limit on files that are present and cannot be used."""

from dataclasses import replace

from distreg_dask.artifacts import service
from distreg_dask.artifacts.service import Service
from distreg_dask.config import Checks
from distreg_dask.errors import counted, listing
from distreg_dask.refresh.arrivals import Skipped
from distreg_dask.workspace import Workspace, translate_storage_errors
from distreg_storage import fingerprint


def skipping_breaches(workspace: Workspace, checks: Checks, skipped: Skipped) -> list[str]:
    """Return the sentence on skipped files, if there are too many."""
    with translate_storage_errors():
        excess = _excess(service.read(workspace.store), checks, skipped) if skipped else []
    if not excess:
        return []
    return [
        f"The run skips {counted(len(excess), 'file')} ({listing(e['file'] for e in excess)}), and "
        f"checks.max_skipped_files is {checks.max_skipped_files}. Mend or remove the files, change "
        "the limit, or run `distreg accept` to do without them."
    ]


def record_skipped(workspace: Workspace, checks: Checks, skipped: Skipped) -> None:
    """Note the files in breach for a later decision, and forget excused ones that have gone."""
    present = {fingerprint(entry) for entry in skipped}

    def record(state: Service) -> Service:
        in_breach = [fingerprint(entry) for entry in _excess(state, checks, skipped)]
        return replace(state, skipped=in_breach, excused=sorted(present & {*state.excused}))

    with translate_storage_errors():
        state = service.read(workspace.store)
    if record(state) != state:
        with workspace.open_for_ingest() as (run, _):
            service.update(run.store, record)


def _excess(state: Service, checks: Checks, skipped: Skipped) -> Skipped:
    """Return the files that count towards the limit, if they are beyond it."""
    counting = [entry for entry in skipped if fingerprint(entry) not in state.excused]
    limit = checks.max_skipped_files
    return counting if limit is not None and len(counting) > limit else []
