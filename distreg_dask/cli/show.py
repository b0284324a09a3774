"""Printing a command's result on stdout, as JSON or as text."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any


def show(result: Any, lines: Iterable[str], as_json: bool) -> None:
    """Print `result`, a dataclass or a dictionary, as JSON; or print the `lines` about it."""
    if as_json:
        print(json.dumps(result if isinstance(result, dict) else asdict(result), indent=2))
    else:
        print("\n".join(lines))
