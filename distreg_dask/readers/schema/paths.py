"""The ids of bags that are named after their files, and the paths that may stand for those ids."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace

from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.sources import Source, split_name


def id_from_path(source: Source, bag_from: str | None, schema: Schema | None = None) -> str:
    """Return the id of a source that is one bag: its name, its folder's, or its relative path.

    A path starts below the folder that has the name of the schema's root, wherever that now is. If
    there is none, it has as many parts as the paths of the first files had.
    """
    *folders, stem = _parts(source.name or "0")
    if bag_from != "path":
        return "".join(folders[-1:]) if bag_from == "folder" else stem
    schema = schema or Schema()
    usual = max(0, len(folders) + 1 - (schema.path_depth or 2))
    starts = [place + 1 for place, name in enumerate(folders) if name == schema.path_root]
    start = min(starts, key=lambda start: abs(start - usual), default=usual)
    return "/".join([*folders[start:], stem])


def with_path_root(schema: Schema, sources: Sequence[Source]) -> Schema:
    """Fix where the paths in ids start, unless that is done: where `sources` were searched for.

    If they lie side by side, it is the folder above, so that its other folders can be added later.
    """
    folders = [_parts(source.name)[:-1] for source in sources if source.name]
    if schema.path_depth or not folders:
        return schema
    deepest = max(map(len, folders))
    searched = [_split(source.root) for source in sources if source.root]
    common = posixpath.commonpath(["/".join(folder) for folder in (*folders, *searched)])
    root = [*filter(None, common.split("/"))][: max(0, deepest - 1)]
    return replace(schema, path_root="".join(root[-1:]), path_depth=deepest - len(root) + 1)


def ids_in_path(text: str, schema: Schema) -> Iterator[str]:
    """Yield the ids that a path in a table of targets may stand for, the likeliest first."""
    if schema.bag_from == "folder":
        yield from _split(text)[:-3:-1]
    parts = _parts(text)
    if schema.path_depth:
        yield from ("/".join(parts[start:]) for start in range(len(parts)))
    elif schema.bag_from == "file":
        yield parts[-1]


def leads_to(text: str, file: str, bag: str, schema: Schema) -> bool:
    """Return whether the folders of a path in a table of targets are those of a `bag`'s `file`."""
    written, actual = _split(text)[:-1], _split(file)[:-1]
    if schema.bag_from == "folder" and _split(text)[-1] == bag:
        written.append(bag)
    is_absolute = text.startswith(("/", "\\")) or ":" in _split(text)[0]
    if is_absolute and written[:1] != actual[:1]:
        written = written[-1:]  # It is from another machine, where the upper folders may differ.
    return not written or actual[-len(written) :] == written


def _split(path: str) -> list[str]:
    parts = path.replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".", "..", "~")] or [""]


def _parts(path: str) -> list[str]:
    """Return a path's folders, and then its file's name without the extension."""
    *folders, name = _split(path)
    return [*folders, split_name(name)[0]]
