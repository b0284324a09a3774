"""The ids of bags that are named after their files, and the paths that may stand for those ids."""

from __future__ import annotations

import filecmp
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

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


def namesake_fault(
    first: str, second: str, bag: str, bag_from: str | None, lack_ids: bool = False
) -> str:
    """Say that two files would be one `bag`, and how to keep them apart."""
    remedy = "Rename one of the files"
    if lack_ids:
        remedy = "Give their bags ids, or give --bag-from file if each file is one bag"
    elif posixpath.dirname(first) != posixpath.dirname(second):
        remedy = (
            f"{remedy}, or start a new study from a folder that holds both"
            if bag_from == "path"
            else "Give --bag-from path to keep the folders in the ids, or --bag-from folder if "
            "each folder is one bag"
        )
    return f"{first} and {second} would both be bag {bag!r}. {remedy}."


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
    written = _written_folders(text, bag, schema)
    return not written or _split(file)[:-1][-len(written) :] == written


def may_lead_to(text: str, file: str, bag: str, schema: Schema, shared: int) -> bool:
    """Do as `leads_to` does in any letter case, and for a path to where the file also is or was.

    Such a path may differ in the first `shared` folders, which all the study's files are in, but
    not in the file's own.
    """
    is_there, is_in_place = os.path.exists(text), os.path.exists(file)
    if is_there and is_in_place and not _are_copies(text, file):
        return False
    written = [name.casefold() for name in _written_folders(text, bag, schema)]
    actual = _split(file.casefold())[:-1]
    is_absolute = text.startswith(("/", "\\")) or ":" in _split(text)[0]
    if is_absolute or is_there:
        written = written[-max(1, len(actual) - shared) :]
    return actual[-len(written) :] == written


def count_shared_folders(files: Iterable[str]) -> int:
    """Return the number of folders, from the top, that all of some files are in."""
    levels = zip(*(_split(file)[:-1] for file in files if file), strict=False)
    return len([*takewhile(lambda names: len(set(names)) == 1, levels)])


def _written_folders(text: str, bag: str, schema: Schema) -> list[str]:
    parts = _split(text)
    return parts if schema.bag_from == "folder" and parts[-1] == bag else parts[:-1]


def _are_copies(path: str, file: str) -> bool:
    """Return whether a path is a `file`, its folder, or a copy of either."""
    if os.path.isdir(path) and not os.path.isdir(file):
        path = os.path.join(path, os.path.basename(file))
    try:
        return os.path.samefile(path, file) or filecmp.cmp(path, file, shallow=False)
    except OSError:
        return False


def _split(path: str) -> list[str]:
    parts = path.replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".", "..", "~")] or [""]


def _parts(path: str) -> list[str]:
    """Return a path's folders, and then its file's name without the extension."""
    *folders, name = _split(path)
    return [*folders, split_name(name)[0]]
