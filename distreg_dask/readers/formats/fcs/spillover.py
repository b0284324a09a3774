"""Compensation: undoing the spillover of each dye into the other dyes' detectors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError
from distreg_dask.readers.column_lookup import fold_name
from distreg_dask.readers.formats.fcs.channels import Channel
from distreg_dask.readers.formats.fcs.segments import DataSet

_KEYWORDS = ("$SPILLOVER", "SPILL", "SPILLOVER", "$SPILL", "$COMP")
_WORST_CONDITION = 1e7  # Beyond this, the rounding of float32 values is all that is left.


@dataclass(frozen=True, eq=False)
class Compensation:
    """The `inverse` of a spillover matrix, and the positions of its channels among a file's.

    Row i of a spillover matrix has the share of dye i that each detector sees.
    """

    positions: list[int]
    inverse: Array

    @classmethod
    def of(cls, data_set: DataSet, channels: Sequence[Channel]) -> Compensation:
        """Read a file's own matrix, or raise `InputError` if it has none that can be applied."""
        keywords = data_set.keywords
        if (key := next(iter(_matrix_keys(keywords)), None)) is None:
            raise no_matrix_error(data_set.display_name)

        def unusable(fault: str) -> InputError:
            return InputError(
                f"{data_set.display_name} cannot be compensated: its spillover matrix ({key}) "
                f"{fault}. Export it with a correct $SPILLOVER, or start a study of compensated "
                "files without --compensate."
            )

        try:
            names, matrix = _parse_matrix(keywords[key])
        except ValueError:
            raise unusable("is not a count n, n names and n × n numbers") from None
        if not names:
            # Such a matrix may be a record of what the instrument has subtracted already, and
            # instruments differ in its units and in which way round it is written.
            raise unusable("names no channels, so what its numbers mean is not known")
        positions = []
        for name in names:
            if len(found := _find_channel(name, channels)) != 1:
                raise unusable(f"names {name!r:.60}, which fits {len(found) or 'no'} channels")
            if found[0] in positions:
                raise unusable(f"names {name!r:.60} twice")
            positions += found
        if not np.linalg.cond(matrix) < _WORST_CONDITION:
            raise unusable("is singular")
        in_percent = (np.diag(matrix) == 100).all()
        return cls(positions, np.linalg.inv(matrix / 100 if in_percent else matrix))

    def apply(self, points: Array) -> None:
        """Compensate an (events, channels) array in place. The sums are in float64."""
        with np.errstate(invalid="ignore", over="ignore"):  # The scan refuses what is not finite.
            points[:, self.positions] = points[:, self.positions] @ self.inverse


def no_matrix_error(display_name: str) -> InputError:
    """Return the error for a source, in any format, that has no matrix to apply."""
    return InputError(
        f"{display_name} has no spillover matrix ($SPILLOVER or SPILL in an FCS file), which "
        "--compensate needs. Export it with its matrix, or start a study of compensated files "
        "without --compensate."
    )


def has_spillover(keywords: Mapping[str, str]) -> bool:
    """Return whether a file says that some dye is seen by another's detector."""
    for key in _matrix_keys(keywords):
        try:
            matrix = _parse_matrix(keywords[key])[1]
        except ValueError:
            return True
        if (matrix != np.diag(np.diag(matrix))).any():
            return True
    return any(key.startswith("$DFC") and value.strip("0.") for key, value in keywords.items())


def _matrix_keys(keywords: Mapping[str, str]) -> list[str]:
    return [key for key in _KEYWORDS if keywords.get(key, "") not in ("", "0")]


def _parse_matrix(text: str) -> tuple[list[str], Array]:
    """Parse a count n, either n names or none, and n × n numbers by row."""
    first, *cells = (cell.strip() for cell in text.rstrip(", ").split(","))
    size = int(first)
    names, matrix = cells[: -size * size], np.array(cells[-size * size :], float)
    if size < 1 or len(names) not in (0, size) or not np.isfinite(matrix).all():
        raise ValueError(text)
    return names, matrix.reshape(size, size)


def _find_channel(name: str, channels: Sequence[Channel]) -> list[int]:
    """The standard names a channel by its detector. Some programs write its marker or number."""
    spellings = (
        (name, [channel.detector for channel in channels]),
        (fold_name(name), [fold_name(channel.detector) for channel in channels]),
        (name, [channel.marker or None for channel in channels]),
        (name, [str(n + 1) for n in range(len(channels))]),
    )
    matches = ([n for n, text in enumerate(texts) if text == key] for key, texts in spellings)
    return next(filter(None, matches), [])
