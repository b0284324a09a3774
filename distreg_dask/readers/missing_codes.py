"""Numbers that stand for missing ones, such as -9999: blanking them, and finding likely ones."""

import re
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array

# The codes of surveys and instruments, the ends of integer types, and floats' fill values.
_USUAL_CODE = re.compile(
    r"-[789]|-?(9+[6-9]|8{2,}|7{2,}|6{3,})(\.9+|\.25)?"
    r"|-?3276[78]|65535|-?214748364[78]|-?[\d.]+e\+[23]\d"
)
_MOST_CODES = 8


def blank_codes(values: Array, codes: Sequence[str]) -> Array:
    """Return floats with NaN in place of the `codes`."""
    for code in map(float, codes):
        with np.errstate(over="ignore"):
            single = np.float32(code)
            # -999.9 may have passed through float32. 99999999 must not match a true 100000000.
            is_exact = values.dtype != np.float32 and code.is_integer() and abs(code) < 2**53
            if is_exact or not 0 < abs(single) < np.inf:
                found = values == np.float64(code)
            else:
                found = values.astype(np.float32, copy=False) == single
        if found.any():
            values = np.where(found, np.nan, values)
    return values


def codes_in(column: pa.Array, codes: Sequence[str]) -> Sequence[str]:
    """Return the `codes` as a column stores them. In float16, -9999 is -10000."""
    if column.type != pa.float16():
        return codes
    with np.errstate(over="ignore"):
        halves = [float(np.float16(float(code))) for code in codes]
    return [*codes, *(repr(half) for half in halves if 0 < abs(half) < np.inf)]


def blank_coded_texts(texts: Sequence[str], codes: Sequence[str]) -> list[str]:
    """Return the names of classes, with "" in place of those that spell one of the `codes`."""
    if not codes:
        return list(texts)
    plain = (text.replace("−", "-") for text in texts)
    numbers = [float(text) if _is_literal(text) else np.nan for text in plain]
    found = np.isnan(blank_codes(np.array(numbers), codes)) & ~np.isnan(numbers)
    return ["" if is_code else text for text, is_code in zip(texts, found, strict=True)]


def likely_codes(values: Array) -> tuple[str, ...]:
    """Return the usual codes among some floats that lie far from all the others."""
    if not len(values) or not any(_is_usual(end.reduce(values)) for end in (np.fmin, np.fmax)):
        return ()
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    low, high = (
        len(list(takewhile(_is_usual, ends[:_MOST_CODES]))) for ends in (distinct, distinct[::-1])
    )
    others = distinct[low : len(distinct) - high]
    if len(others) < 2:
        return ()
    least, most = float(others[0]), float(others[-1])
    gaps = np.maximum(least - distinct.astype(float), distinct.astype(float) - most)
    # Incomes span more than 9999, but none is negative.
    is_far = (gaps > 2 * (most - least)) | ((distinct <= -99) & (least >= 0))
    # 99.99 is one more price among 9.99 and 19.99.
    endings = [_spell(number).partition(".")[2] for number in others[:_MOST_CODES]]
    for place in np.flatnonzero(is_far & (distinct > 0) & (distinct % 1 > 0)):
        is_far[place] = 2 * endings.count(_spell(distinct[place]).partition(".")[2]) < len(endings)
    texts = map(_spell, distinct[is_far])
    pairs = zip(texts, counts[is_far], strict=True)
    return tuple(text for text, count in pairs if count > 1 or re.match("-?999", text))


def _is_literal(text: str) -> bool:
    return re.fullmatch(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?", text, re.IGNORECASE) is not None


def _spell(number: np.floating) -> str:
    """Write a number with the fewest digits that tell it apart at its own precision."""
    return repr(float(str(number))).removesuffix(".0")


def _is_usual(number: np.floating) -> bool:
    return not -7 < number < 7 and _USUAL_CODE.fullmatch(_spell(number)) is not None
