"""Content hashes, from which the keys of stored objects are made."""

import json
from typing import Any

import numpy as np
import xxhash


def fingerprint(*parts: Any) -> str:
    """Return a hash, as 32 hex digits, of JSON values that may contain NumPy arrays."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=_to_json).encode())


def _to_json(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"{type(value).__name__} is neither a JSON value nor an array")
    if value.ndim == 0 or value.dtype.kind in "OUT":
        return value.tolist()
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    return [value.dtype.name, value.shape, xxhash.xxh3_128_hexdigest(data.data)]
