"""The versions that every process of a cluster must share."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NamedTuple

from distreg_dask.errors import InputError

PACKAGE = "distreg-dask"


class Software(NamedTuple):
    """A process's minor version of Python, which fixes its bytecode, and its version of distreg."""

    python: str
    distreg: str

    @staticmethod
    @cache
    def here() -> Software:
        """Return the software of this process."""
        try:
            distreg = version(PACKAGE)
        except PackageNotFoundError:
            distreg = "none"
        return Software(f"{sys.version_info.major}.{sys.version_info.minor}", distreg)

    @staticmethod
    def reported(report: Mapping[str, Any]) -> Software:
        """Return the software in one process's part of what ``Client.get_versions`` returns."""
        python = ".".join(report["host"]["python"].split(".")[:2])
        return Software(python, report["packages"].get(PACKAGE) or "none")

    def require(self, who: str, theirs: Software) -> None:
        """Raise `InputError` unless the process called `who` has this same software."""
        for name, own, other in zip(("Python", "distreg version"), self, theirs, strict=True):
            if own != other:
                raise InputError(
                    f"{who} has {name} {other}, and this process has {own}. Install the same "
                    "version on the scheduler and on every worker."
                )
