"""The first step of a scheduled run, which takes in what has changed under a config's patterns."""

from __future__ import annotations

import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from glob import has_magic
from typing import TypeAlias

from distreg_dask.artifacts import catalogs
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.config import Config
from distreg_dask.errors import InputError, counted, listing, without_secrets
from distreg_dask.pipeline.ingest.add_remove import AddResult
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import ReadOptions, Source
from distreg_dask.readers.formats import open_table
from distreg_dask.readers.sources import Listing, list_sources, passed_over_warnings
from distreg_dask.refresh.deliveries.sync import Inbox, synchronise
from distreg_dask.workspace import Workspace

Skipped: TypeAlias = list[dict[str, str]]


def take_in(workspace: Workspace, config: Config) -> tuple[AddResult, Skipped]:
    """Update the data, and return what changed and the files that are there but cannot be used."""
    if not config.data.files:
        workspace.require_study()

    def work() -> tuple[AddResult, Skipped]:
        with workspace.open_for_ingest() as (run, prepare):
            head = catalogs.load(run.store)
            inbox, absent = _list_inbox(run, config, head)
            if inbox is None:
                return AddResult(version=head.version, n_bags=len(head)), []
            added = synchronise(run, head, inbox, config, prepare)
            if added.skipped_files and not added.version:
                raise InputError(_nothing_read(added.skipped_files))
            return added, added.skipped_files + absent

    added, skipped = workspace.monitor.stage("add", work)
    warn_of_skipped(workspace, skipped)
    return added, skipped


def warn_of_skipped(workspace: Workspace, skipped: Skipped) -> None:
    """Name each file that is left out, and say why."""
    for entry in skipped:
        workspace.monitor.warn(f"Skipped {entry['file']}: {entry['error']}")


def list_inputs(patterns: Sequence[str], config: Config, others: Sequence[Source] = ()) -> Listing:
    """List the sources under some patterns, less what the run itself writes and the `others`."""
    own = [config.data.study.removeprefix("file://")] if config.data.study else []
    excluded = tuple(f"{path.rstrip('/')}/" for path in (*own, *(other.name for other in others)))

    is_output = re.compile(config.output_pattern).fullmatch

    def is_input(name: str) -> bool:
        return not (f"{name}/".startswith(excluded) or is_output(name))

    found = list_sources(list(patterns))
    return replace(
        found,
        sources=[source for source in found.sources if is_input(source.name)],
        faults={name: text for name, text in found.faults.items() if is_input(name)},
        passed_over=tuple(filter(is_input, found.passed_over)),
    )


def _list_inbox(run: Run, config: Config, head: Catalog) -> tuple[Inbox | None, Skipped]:
    """List the files, and say if the table of targets is missing. None means that the run waits."""
    options, absent = config.reading, []
    labels = _list_tables(config)
    points = list_inputs(config.data.files, config, labels.sources)
    for warning in passed_over_warnings([*points.passed_over, *labels.passed_over]):
        run.warn(warning)
    if (options.bag_from or head.roles.bag_from) is None:
        points = replace(points, sources=[f for s in points.sources for f in s.members or [s]])
    if options.bag_from == "path":  # Ids must leave room for the patterns that match nothing yet.
        rooted = [replace(source, root=points.root or source.root) for source in points.sources]
        points = replace(points, sources=rooted)
    if options.targets is not None and not labels.sources:
        name = without_secrets(str(options.targets))
        if not head.roles.targets:
            # The first files fix the roles for good, and only a table shows whose a column is.
            absent_columns = [] if head.schema else _absent_columns(points.sources, options)
            waiting = head.schema is None and bool(options.covariate or absent_columns)
            outcome = "no file is read" if waiting else "no bag has a label"
            if absent_columns:
                outcome += f": the points have no column {listing(absent_columns)}"
            run.warn(f"There is no {name} as yet, so {outcome}.")
            if waiting:
                return None, []
        elif not labels.faults and labels.root != name.rstrip("/") and not has_magic(name):
            absent = [
                {"file": name, "error": "It is not there. Put it back, or mend data.targets."}
            ]
        options = replace(options, targets=None, target=(), covariate=())
    if not (points.sources or points.faults or head.version):
        run.warn(f"No file matches data.files ({listing(config.data.files)}) as yet.")
        return None, []
    return Inbox(points, labels, options), absent


def _absent_columns(sources: Sequence[Source], options: ReadOptions) -> list[str]:
    """Return the patterns of `ignore` and `categorical` that the first readable source lacks."""
    patterns = (*options.ignore, *options.categorical)
    for source in sources if patterns else ():
        with suppress(InputError), open_table(source, options, None) as table:
            return [pattern for pattern in patterns if not table.lookup.matching(pattern)]
    return []


def _list_tables(config: Config) -> Listing:
    targets = config.reading.targets
    if targets is None or isinstance(targets, str):
        return list_inputs([targets] if targets else [], config)
    # A frame in memory has no time to go by, so it counts as changed on every run.
    return Listing([Source("data.targets", uuid.uuid4().hex, "memory", content=targets)], {}, "")


def _nothing_read(skipped: Skipped) -> str:
    """Blame the config: until one file has been read, it is likelier wrong than every file."""
    return (
        f"The study has no bags, and no file under data.files can be read "
        f"({counted(len(skipped), 'file')} tried). {skipped[0]['error']} In a config, the flags of "
        "`distreg add` are keys under [data]."
    )
