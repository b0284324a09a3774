"""The files that scheduled runs follow, and how a listing differs from what was last seen."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog, zero_table
from distreg_dask.core.table import Table
from distreg_dask.pipeline.ingest import known_files
from distreg_dask.readers import Source
from distreg_dask.readers.sources import Listing

FileKind = Literal["points", "labels"]
FileDecision = Literal["", "held", "accepted", "appended", "rejected", "refused"]
DELETION = "deletion"  # The subject of a decision on a file's disappearance.


@dataclass(eq=False)
class TrackedFile:
    """A row of `Catalog.files`: one file, through all its renamings and revisions.

    Attributes
    ----------
    name, path : its name when it was last seen, whole and relative to the root of the patterns
    stamp, digest : its size and time, and a hash of its content, when it was last taken in
    state : ``gone`` once it has been deleted, or ``kept`` if its rows stay even in a mirror
    decision, subject, reason : what was decided about one content of the file, or about its
        `DELETION`. ``held`` awaits a person, who makes it ``accepted``, ``appended`` or
        ``rejected``. ``refused`` contradicts another file
    contradicts : the number of that other file
    shares : whether the study has some of its rows from another file
    undo_from : the earliest version from which its changes can still be withdrawn
    first, last, read_in : in a table of targets for windows, the earliest and the latest one's
        start, and the version for which it was last read
    """

    number: int
    kind: FileKind
    name: str
    path: str
    stamp: str = ""
    digest: str = ""
    state: Literal["present", "gone", "kept"] = "present"
    decision: FileDecision = ""
    subject: str = ""
    reason: str = ""
    contradicts: int = 0
    shares: bool = False
    undo_from: int = 0
    first: float = 0.0
    last: float = 0.0
    read_in: int = 0

    def decided(self, decision: str, subject: str) -> bool:
        """Return whether this decision was made about this content."""
        return (self.decision, self.subject) == (decision, subject)

    def hold(self, subject: str, reason: str) -> None:
        """Leave a content, or the file's deletion, for a person to decide on."""
        self.decision, self.subject, self.reason = "held", subject, reason

    def clear_decision(self) -> None:
        """Forget a decision whose subject is no longer there."""
        self.decision, self.subject, self.reason = "", "", ""


@dataclass(frozen=True, eq=False)
class Differences:
    """How a listing differs from the tracked files of one kind.

    Attributes
    ----------
    listed : every source, with the file that last had its name, if any
    missing : the files that are not there, now or since an earlier run
    """

    root: str
    listed: list[tuple[Source, TrackedFile | None]]
    missing: list[TrackedFile]

    @property
    def changed(self) -> list[tuple[Source, TrackedFile | None]]:
        """The sources that must be read: new or changed ones, and those that are held."""
        return [
            (source, file)
            for source, file in self.listed
            if file is None or file.state != "present" or file.stamp != source.stamp
        ]

    @property
    def just_left(self) -> list[TrackedFile]:
        """The files that were there at the last run, and are not now."""
        return [file for file in self.missing if file.state == "present"]

    def claim(self, source: Source, file: TrackedFile | None) -> TrackedFile | None:
        """Take a source for a missing `file` under a new name, unless another source is that."""
        if file is None or file in self._claimed:
            return None
        self._claimed.add(file)
        file.name, file.path = source.name, self.path_of(source)
        return file

    @property
    def unclaimed(self) -> list[TrackedFile]:
        """The missing files that have come back neither under their own names nor under others."""
        return [file for file in self.missing if file not in self._claimed]

    @cached_property
    def _claimed(self) -> set[TrackedFile]:
        return {file for _, file in self.listed if file}

    def path_of(self, source: Source) -> str:
        """Return a source's name relative to the root."""
        return source.name.removeprefix(self.root).lstrip("/")


class FileTracker:
    """`Catalog.files` as objects that a run can change."""

    def __init__(self, catalog: Catalog) -> None:
        columns = [column.tolist() for column in catalog.files.values()]
        rows = (dict(zip(catalog.files, row, strict=True)) for row in zip(*columns, strict=True))
        self._files = {row["number"]: TrackedFile(**row) for row in rows}
        self._last_number = max(self._files, default=0)

    def __iter__(self) -> Iterator[TrackedFile]:
        return iter(self._files.values())

    def __getitem__(self, number: int) -> TrackedFile:
        return self._files[number]

    def new(self, kind: FileKind, name: str, path: str) -> TrackedFile:
        """Start to follow a file."""
        self._last_number += 1
        file = self._files[self._last_number] = TrackedFile(self._last_number, kind, name, path)
        return file

    def adopt(
        self, catalog: Catalog, listing: Listing, patterns: Sequence[str], mirror: bool
    ) -> Catalog:
        """Follow the files under `patterns` that were added by hand, or by an earlier release."""
        known, listed = known_files.taken_in(catalog), {source.name for source in listing.sources}
        followed, origins = {file.name for file in self}, dict[int, int]()
        unowned = set(catalog.parts["content"][catalog.parts["origin"] == 0].tolist())
        unowned.update(catalog.overruled["content"][catalog.overruled["origin"] == 0].tolist())
        rows = zip(known["name"], known["stamp"], known["content"].tolist(), strict=True)
        latest = {name: (stamp, content) for name, stamp, content in rows if name not in followed}
        moved = {} if followed else _moved_with_root(latest, listing, patterns, needs_proof=mirror)
        for name in sorted(latest, key=lambda name: name not in listed):  # A present copy owns.
            stamp, content = latest[name]
            if content in unowned and (name in listed or name in moved or _matches(name, patterns)):
                # One that is not there counts as having just left, since it may have.
                path = moved.get(name, name.removeprefix(listing.root).lstrip("/"))
                file = self.new("points", name, path)
                file.stamp, file.shares = stamp, content in origins
                origins.setdefault(content, file.number)

        def with_origins(table: Table) -> Table:
            adopted = np.array([origins.get(c, 0) for c in table["content"].tolist()], np.int64)
            return Table(table, origin=np.where(table["origin"] > 0, table["origin"], adopted))

        if not origins:
            return catalog
        parts, overruled = with_origins(catalog.parts), with_origins(catalog.overruled)
        return replace(catalog, parts=parts, overruled=overruled)

    def compare(self, kind: FileKind, listing: Listing) -> Differences:
        """Pair each source with the file that had its name or, if the root has moved, its path."""
        files = sorted((f for f in self if f.kind == kind), key=lambda f: f.state == "present")
        names, by_name = {s.name for s in listing.sources}, {file.name: file for file in files}
        by_path = {file.path: file for file in files if file.name not in names}
        differences = Differences(listing.root, [], [])
        for source in listing.sources:
            path = differences.path_of(source)
            file = by_name.get(source.name) or by_path.pop(path, None)
            differences.listed.append((source, file))
            if file is not None:
                file.name, file.path = source.name, path
                is_back = file.subject == DELETION and file.state == "present"
                if is_back or (file.decision == "held" and file.stamp == source.stamp):
                    file.clear_decision()
        there = {file for _, file in differences.listed if file and file.state == "present"}
        differences.missing.extend(
            file for file in files if file not in there and not _is_hidden(file.name, listing)
        )
        return differences

    def store(self, catalog: Catalog) -> Catalog:
        """Write the files into a catalog, less the deleted ones that nothing refers to."""
        tables = (catalog.parts, catalog.statements, catalog.overruled)
        columns = [table["origin"] for table in tables]
        columns += [catalog.displaced_parts["by"], catalog.displaced_fields["by"]]
        # The last file is always kept, so that its number is not used again.
        needed = {self._last_number, *np.unique(np.concatenate(columns)).tolist()}
        files = [
            file
            for file in self
            if file.state == "present" or file.number in needed or file.decision == "rejected"
        ]
        table = zero_table("files", len(files))
        for name, column in table.items():
            column[:] = [getattr(file, name) for file in files]
        return replace(catalog, files=table)


def find_renamed(candidates: Iterable[TrackedFile]) -> dict[str, TrackedFile]:
    """Index missing files by the digests under which they would be recognised if they came back.

    A content that is held is left out, since a new name is how a person says that it is new.
    """
    return {
        digest: file
        for file in sorted(candidates, key=lambda file: file.state == "present")
        for digest in (file.digest, "" if file.decision == "held" else file.subject)
        if digest
    }


def _moved_with_root(
    known: Mapping[str, tuple[str, int]],
    listing: Listing,
    patterns: Sequence[str],
    needs_proof: bool,
) -> dict[str, str]:
    """Find the `known` files that the patterns matched under a former root, if it has moved.

    Returns their paths by their former names. An unchanged stamp is proof of the move.
    """
    if any(name.startswith(f"{listing.root}/") for name in known):
        return {}
    stamps = {s.name.removeprefix(listing.root).lstrip("/"): s.stamp for s in listing.sources}
    by_root: dict[str, dict[str, str]] = defaultdict(dict)
    for name in known:
        for slash in re.finditer("/", name):
            if (path := name[slash.end() :]) in stamps:
                by_root[name[: slash.start()]][name] = path
    root, paths = max(by_root.items(), key=lambda item: len(item[1]), default=("", {}))
    if not any(known[name][0] == stamps[path] for name, path in paths.items()):
        return {} if needs_proof else paths
    below = {name: name[len(root) + 1 :] for name in known if name.startswith(f"{root}/")}
    return {n: path for n, path in below.items() if _matches(f"{listing.root}/{path}", patterns)}


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(
        fnmatchcase(name, pattern) or f"{name}/".startswith(f"{pattern.rstrip('/')}/")
        for pattern in patterns
    )


def _is_hidden(name: str, listing: Listing) -> bool:
    """Return whether a fault of the listing leaves it unknown whether a file is there, whole."""
    return any(
        f"{name}/".startswith(f"{fault.rstrip('/')}/") or fault.startswith(f"{name}/")
        for fault in listing.faults
    )
