"""Taking in the files that are new or changed under a config's patterns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from distreg_dask.artifacts import catalogs
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.config import Config
from distreg_dask.errors import InputError, counted, listing, without_secrets
from distreg_dask.pipeline.ingest import add_remove, known_files
from distreg_dask.pipeline.ingest.add_remove import AddResult
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import ReadOptions, Source, expand
from distreg_dask.refresh.run_state import recall, remember
from distreg_dask.workspace import Workspace
from distreg_storage import fingerprint

Skipped: TypeAlias = list[dict[str, str]]


def take_in(workspace: Workspace, config: Config) -> tuple[AddResult, Skipped]:
    """What changed, and the files that are present and unusable, whenever they were last tried."""
    if not config.data.files:
        workspace.require()

    def work() -> tuple[AddResult, Skipped]:
        with workspace.ingesting() as (run, prepare):
            files = present(config.data.files, config)
            head = catalogs.load(run.store)
            options, absent = _usable_options(run, config.reading, head)
            if options is None or not (files or len(head)):
                if not files:
                    run.warn(f"No file matches data.files ({listing(config.data.files)}) as yet.")
                return AddResult(version=head.version, n_bags=len(head)), []

            terms = {"options": fingerprint(vars(replace(config.reading, targets=None)))}
            changed = recall(run.store, "reading") != terms
            if changed:
                _forget_refusals(run)
            added = add_remove.add(run, files, options, "refresh", prepare=prepare)
            if changed:
                remember(run.store, "reading", terms)
            catalog = catalogs.load(run.store)
            skipped = _still_skipped(catalog, files, added)
            if skipped and not catalog.next_ordinal:
                raise InputError(_nothing_read(skipped))
            return added, skipped + absent

    added, skipped = workspace.monitor.stage("add", work)
    warn_of_skipped(workspace, skipped)
    return added, skipped


def warn_of_skipped(workspace: Workspace, skipped: Skipped) -> None:
    """Name each file that is left out, and say why."""
    for entry in skipped:
        workspace.monitor.warn(f"Skipped {entry['file']}: {entry['error']}")


def present(patterns: Sequence[str], config: Config) -> list[Source]:
    """The sources under some patterns, less what the run itself writes."""
    own = [
        path.removeprefix("file://") for path in (config.data.study, config.predict.output) if path
    ]
    return [
        source
        for source in expand(list(patterns), allow_empty=True)
        if not any(f"{source.name}/".startswith(f"{path.rstrip('/')}/") for path in own)
    ]


def _usable_options(
    run: Run, options: ReadOptions, head: Catalog
) -> tuple[ReadOptions | None, Skipped]:
    """The options to read with while the table of targets is not there; None means wait."""
    if options.targets is None or expand([options.targets], allow_empty=True):
        return options, []
    name = without_secrets(str(options.targets))
    without = replace(options, targets=None, target=(), covariate=())
    if head.roles.targets:
        return without, [
            {"file": name, "error": "It is not there. Put it back, or mend data.targets."}
        ]
    # The first files fix the roles for good, and only the table can tell whose a covariate is.
    waiting = head.schema is None and bool(options.covariate)
    run.warn(
        f"There is no {name} as yet, so {'no file is read' if waiting else 'no bag has a label'}."
    )
    return None if waiting else without, []


def _nothing_read(skipped: Skipped) -> str:
    """Until one file has been read, the fault is more likely in the config than in every file."""
    return (
        f"The study has no bags, and no file under data.files can be read "
        f"({counted(len(skipped), 'file')} tried). {skipped[0]['error']} In a config, the flags of "
        "`distreg add` are keys under [data]."
    )


def _forget_refusals(run: Run) -> None:
    """Have skipped files tried again: other reading options may be just what they needed."""
    while ((head := catalogs.load(run.store)).sources["error"] != "").any():
        run.confirm()
        catalogs.commit(run.store, replace(head, sources=known_files.counted(head)), {})


def _still_skipped(catalog: Catalog, files: Sequence[Source], added: AddResult) -> Skipped:
    stamps = {source.name: source.stamp for source in files}
    known = catalog.sources
    errors = {
        name: error
        for name, stamp, error in zip(known["name"], known["stamp"], known["error"], strict=True)
        if error and stamps.get(name) == stamp
    }
    errors |= {entry["file"]: entry["error"] for entry in added.skipped_files}
    return [{"file": name, "error": error} for name, error in sorted(errors.items())]
