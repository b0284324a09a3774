"""Keys that are determined by content."""

import json
from typing import Any

import numpy as np
import xxhash


def fingerprint(*parts: Any) -> str:
    """32 hex digits that identify JSON values with arrays among them."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=_reduce).encode())


def _reduce(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"{type(value).__name__} is neither a JSON value nor an array")
    if value.ndim == 0 or value.dtype.kind in "OUT":
        return value.tolist()
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    return [value.dtype.name, value.shape, xxhash.xxh3_128_hexdigest(data.data)]
