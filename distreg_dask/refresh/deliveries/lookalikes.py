"""Finding files of common values, such as ratings, that seem to repeat one another.

No single row of such files is evidence. But the end of one file can be the start of another, as in
windows of time that overlap, and one file can hold all the rows of another when chance would not
have it so. Neither shows which rows are the repeated ones, so a *lookalike* is only held.
"""

import math
from collections import defaultdict

import numpy as np
from scipy.special import chdtr

from distreg_dask.core.arrays import Array, offsets_of
from distreg_dask.core.jit import compiled_strictly
from distreg_dask.core.table import Table, grouped

_SAMPLED_BAGS = 64  # Of each new file, so many bags are compared.
_LATEST, _LARGEST = 60, 4  # A new part is compared with so many of the other parts of its bag.
_FALSE_ALARMS = 1e-3  # The chance that is risked in a run of suspecting independent files.
_MIN_CHANGES = 20
_MIN_CONTAINED = 0.9  # In the other bags, rows may have been corrected.
_MIN_SIZE_RATIO = 0.25
_ALL_STORED = np.iinfo(np.int64).max  # The owner of all the stored rows of a bag together.

# The evidence on how one part lies in another. It is summed over the bags that two files share.
_BAGS, _AHEAD, _LEAD, _SQUARED_LEAD, _CONTAINED, _LOG_CHANCE, _CHI_SQUARED, _FREEDOM = range(8)

OwnerPair = tuple[int, int]


class FileComparison:
    """Gathers evidence on pairs of files, from a few bags at a time.

    `parts` are the rows of a `PartPool`'s table that will be given to `add`.
    """

    def __init__(self, parts: Table) -> None:
        bags = [np.sort(parts["bag"][rows]) for owner, rows in grouped(parts["owner"]) if owner < 0]
        self._sampled = np.concatenate([parts["bag"][:0], *(b[:_SAMPLED_BAGS] for b in bags)])
        self._evidence: dict[OwnerPair, Array] = defaultdict(lambda: np.zeros((2, 8)))
        self._stored_beside: dict[int, set[int]] = defaultdict(set)

    def add(self, parts: Table, hashes: Array) -> None:
        """Compare the parts of whole bags, in order of bag, given the hashes of their rows."""
        sampled = np.isin(parts["bag"], self._sampled)
        parts, hashes = parts.take(sampled), hashes[np.repeat(sampled, parts["size"])]
        owners, offsets = parts["owner"], offsets_of(parts["size"])
        firsts, stops = (np.searchsorted(parts["bag"], parts["bag"], s) for s in ("left", "right"))
        # A second copy of the rows has each bag's stored parts, which come first, sorted as one.
        apart = np.repeat(np.arange(len(owners)), parts["size"])
        together = np.where(owners[apart] < 0, apart, firsts[apart])
        ordered = np.concatenate([hashes[np.lexsort((hashes, by))] for by in (apart, together)])
        for owner, own in ((owner, own) for owner, own in grouped(owners) if owner < 0):
            pairs = []
            for part in own[:_SAMPLED_BAGS].tolist():
                first, stop, span = firsts[part], stops[part], offsets[part : part + 2].tolist()
                largest = first + np.argsort(-parts["size"][first:stop])[:_LARGEST]
                others = {*range(max(first, part - _LATEST), part), *largest.tolist()} - {part}
                pairs += [(owners[o], offsets[o], offsets[o + 1], *span) for o in others]
                if len(stored := owners[first:stop][owners[first:stop] >= 0]) > 1:
                    start, end = len(hashes) + offsets[[first, first + len(stored)]]
                    pairs.append((_ALL_STORED, start, end, *span))
                    self._stored_beside[owner].update(stored.tolist())
            table = np.array(pairs, np.int64)
            evidence = _compare_spans(hashes, ordered, table[:, 1:].copy())
            for partner, rows in grouped(table[:, 0]):
                self._evidence[partner, owner] += evidence[rows].sum(axis=0)

    def lookalikes(self) -> set[OwnerPair]:
        """Return each (other, new) pair of owners whose likeness chance does not explain."""
        found, risk = set(), _FALSE_ALARMS / max(1, len(self._evidence))
        for (other, new), evidence in self._evidence.items():
            if other == _ALL_STORED:
                if _is_contained(evidence[0], risk):
                    found |= {(stored, new) for stored in self._stored_beside[new]}
            elif any(
                _is_contained(one, risk) or _runs_into(one, reverse)
                for one, reverse in (evidence, evidence[::-1])
            ):
                found.add((other, new))
        return found

    def contained(self) -> set[OwnerPair]:
        """Return each (other, new) pair in which the other has the new rows, if by chance."""
        return {
            pair
            for pair, (_, new_in_other) in self._evidence.items()
            if new_in_other[_CONTAINED] >= _MIN_CONTAINED * new_in_other[_BAGS]
        }


def _is_contained(evidence: Array, risk: float) -> bool:
    """Return whether one file's rows are in another's, in a way that is unlikely by chance.

    Large parts of few values contain one another in any case. If they share their rows, then the
    values' frequencies are also closer than those of independent samples can be.
    """
    bags, contained = evidence[_BAGS], evidence[_CONTAINED]
    if contained < min(_MIN_CONTAINED * bags, max(2, bags - 1)):
        return False
    log_chance = evidence[_LOG_CHANCE] + (bags - contained) * math.log(bags)
    too_close = evidence[_FREEDOM] > 0 and chdtr(evidence[_FREEDOM], evidence[_CHI_SQUARED]) < risk
    return bool(log_chance < math.log(risk) or too_close)


def _runs_into(evidence: Array, reverse: Array) -> bool:
    """Return whether, in most bags, one file ends with the rows with which another begins.

    Sorted or seasonal rows can do so by chance, but then as often with the files in `reverse`.
    """
    by_chance = reverse[_LEAD] + 5 * math.sqrt(2 * reverse[_SQUARED_LEAD])
    return bool(
        2 * evidence[_AHEAD] >= evidence[_BAGS] and evidence[_LEAD] >= _MIN_CHANGES + by_chance
    )


@compiled_strictly
def _compare_spans(hashes: Array, ordered: Array, spans: Array) -> Array:
    """Return the (pairs, 2, 8) evidence on the first of two spans of rows, and on the second.

    The rows are sorted within each span of `ordered`. A span beyond the `hashes` has no order.
    """
    evidence = np.zeros((len(spans), 2, 8))
    for pair in range(len(spans)):
        first, second = slice(spans[pair, 0], spans[pair, 1]), slice(spans[pair, 2], spans[pair, 3])
        one, other = hashes[first], hashes[second]
        forward, backward, one_run, other_run = 0, 0, 0, 0
        if len(one):
            forward, other_run = _align(one, other)
            backward, one_run = _align(other, one)
        _weigh(ordered[first], ordered[second], forward - backward, one_run, evidence[pair, 0])
        _weigh(ordered[second], ordered[first], backward - forward, other_run, evidence[pair, 1])
    return evidence


@compiled_strictly
def _weigh(rows: Array, other: Array, lead: int, run: int, evidence: Array) -> None:
    """Fill in the evidence on one part, from its sorted rows and those of the other.

    It has `lead` more changes in common with the other at its end than at its start, and `run` is
    its number of changes if the other has all its rows one after another.
    """
    lead = max(lead, 0)
    evidence[_BAGS], evidence[_AHEAD] = 1, lead > 0
    evidence[_LEAD], evidence[_SQUARED_LEAD] = lead, lead**2
    size, total = len(rows), len(rows) + len(other)
    share, log_chance, chi_squared = size / total, 0.0, 0.0
    n_values = row = start = 0
    slack, log_likeliest = -size, -_log_choose(total, size)
    for stop in range(1, len(other) + 1):
        if stop < len(other) and other[stop] == other[start]:
            continue
        count = 0
        while row < size and rows[row] == other[start] and count < stop - start:
            row, count = row + 1, count + 1
        if size - row > len(other) - stop or (row < size and rows[row] <= other[start]):
            return  # The other lacks a row.
        copies, start, n_values = count + stop - start, stop, n_values + 1
        log_chance += _log_chance_of_at_most_half(copies, size, total)
        slack, log_likeliest = slack + copies // 2, log_likeliest + _log_choose(copies, copies // 2)
        deviation = max(abs(count - share * copies), 0.5)  # Whole numbers often agree exactly.
        chi_squared += deviation**2 / (copies * share * (1 - share))
    # Two more bounds on that chance. Parts of nearly one size can hold one another in only a few
    # ways. And at each place, a change from row to row matches with a chance of at most a half.
    by_ways = log_likeliest + _log_choose(slack + n_values - 1, slack)
    by_order = math.log(len(other)) - run * math.log(2)
    evidence[_LOG_CHANCE] = min(log_chance, by_ways, by_order)
    evidence[_CONTAINED] = 1
    if size >= _MIN_SIZE_RATIO * len(other):
        evidence[_CHI_SQUARED], evidence[_FREEDOM] = chi_squared, n_values - 1


@compiled_strictly
def _log_chance_of_at_most_half(copies: int, drawn: int, total: int) -> float:
    """Return the log of the chance that drawing rows at random takes at most half of some copies.

    The counts of the values are negatively associated, so a sum of these bounds the joint chance.
    """
    chance = 0.0
    for taken in range(max(0, drawn - (total - copies)), min(copies // 2, drawn) + 1):
        ways = _log_choose(copies, taken) + _log_choose(total - copies, drawn - taken)
        chance += math.exp(ways - _log_choose(total, drawn))
    return math.log(chance)


@compiled_strictly
def _log_choose(count: int, chosen: int) -> float:
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)


@compiled_strictly
def _count_changes(rows: Array) -> int:
    changes = 0
    for row in range(1, len(rows)):
        changes += rows[row] != rows[row - 1]
    return changes


@compiled_strictly
def _align(rows: Array, other: Array) -> tuple[int, int]:
    """Search `rows` for the `other`, as Knuth, Morris and Pratt search for a string.

    Returns the number of changes in the last rows, as far as the other begins with them; and the
    number in the other, if all of it is found.
    """
    borders, length = np.zeros(min(len(other), len(rows)), np.int64), 0
    for end in range(1, len(borders)):
        while length and other[end] != other[length]:
            length = borders[length - 1]
        length += other[end] == other[length]
        borders[end] = length
    length, found = 0, False
    for row in rows:
        while length and (length == len(other) or row != other[length]):
            length = borders[length - 1]
        length += row == other[length]
        found |= length == len(other)
    return _count_changes(other[:length]), found * _count_changes(other)
