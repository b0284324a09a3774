"""The expression of ``--where``. It is parsed into a few known operations, and is never executed.

Logic is SQL's: a comparison with a missing value is unknown, and only a row for which the whole is
true is kept. With false, unknown and true as 0, ½ and 1, ``and`` is a minimum and ``or`` a maximum.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Any, Protocol, TypeAlias

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError

UNKNOWN = 0.5

_LONGEST = 4000
_TOKENS = re.compile(
    r"""'(?P<single>(?:[^']|'')*)'|"(?P<double>[^"]*)"|`(?P<name>[^`]*)`|<>|(?<![=!<>])=(?!=)|#|\s"""
    r"|\b(?:and|or|not|in|is|null|none|true|false)\b",
    re.IGNORECASE,
)
_SPELLINGS = {"=": "==", "<>": "!=", "#": "?"}
_SPELLINGS |= {"null": "None", "none": "None", "true": "True", "false": "False"}
_ARITHMETIC = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Mod: np.mod,
}
_ORDER = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d.*)?")
_ADVICE = (
    "Compare columns with numbers or quoted text, and join the comparisons with and, or and not, "
    """as in "hour < 12 and carrier in ('AA', 'UA')"."""
)


class Cells(Protocol):
    """The columns of a batch of rows, read in each of the ways that a comparison may need."""

    def numbers(self, name: str) -> Array:
        """Return a column that must hold numbers. Missing is NaN."""

    def numbers_or_times(self, name: str) -> Array:
        """Do as `numbers` or `times` does, whichever suits the column."""

    def times(self, name: str) -> Array:
        """Return the seconds of a column that must hold times."""

    def moment(self, text: str) -> float:
        """Return the seconds of a time that the expression holds."""

    def texts(self, name: str) -> Array:
        """Return each cell as a category. Missing is empty."""

    def equals(self, name: str, text: str) -> Array:
        """Return the truth of each cell's being this text."""

    def truths(self, name: str) -> Array:
        """Return the truth of each cell of a column of true and false."""


_Term: TypeAlias = Callable[[Cells], Any]


class RowFilter:
    """A parsed expression, and the `columns` that it reads. A bad one raises `InputError`."""

    def __init__(self, text: str) -> None:
        self._text, self._quoted = text, dict[str, str]()
        self.columns: list[str] = []
        if len(text) > _LONGEST:
            raise InputError(f"--where is longer than the limit of {_LONGEST:,} characters.")
        try:
            tree = ast.parse(_TOKENS.sub(self._respell, text).strip(), mode="eval")
            self._truth = self._condition(tree.body)
        except InputError:
            raise
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
            raise InputError(
                f"--where {text!r:.200} cannot be read. {_ADVICE} Put a column's name between "
                "backticks if it is not one plain word."
            ) from None

    def keeps(self, cells: Cells, count: int) -> Array:
        """Return the mask of those of `count` rows for which the expression is true."""
        with np.errstate(all="ignore"):
            return np.broadcast_to(self._truth(cells) == 1, count)

    def _respell(self, token: re.Match[str]) -> str:
        """Write SQL's words as Python's, and take quoted text and names literally."""
        if token.lastgroup == "name":
            self._quoted[placeholder := f"__column{len(self._quoted)}__"] = token["name"]
            return placeholder
        if token.lastgroup:
            text = token[token.lastgroup]
            return repr(text.replace("''", "'") if token.lastgroup == "single" else text)
        return _SPELLINGS.get(word := token[0].lower(), word.strip() or " ")

    def _condition(self, node: ast.expr) -> _Term:
        match node:
            case ast.BoolOp(op, values):
                join = np.minimum if isinstance(op, ast.And) else np.maximum
                return _joined(join, [self._condition(value) for value in values])
            case ast.UnaryOp(ast.Not(), operand):
                return _negated(self._condition(operand))
            case ast.Compare(left, ops, others):
                pairs = zip(ops, pairwise([left, *others]), strict=True)
                return _joined(np.minimum, [self._comparison(op, *sides) for op, sides in pairs])
            case ast.Constant(bool(value)):
                return lambda cells: float(value)
        name = self._column(node)
        return lambda cells: cells.truths(name)

    def _comparison(self, op: ast.cmpop, left: ast.expr, right: ast.expr) -> _Term:
        match op:
            case ast.Eq() | ast.Is():
                return self._equality(left, right)
            case ast.In():
                members = right.elts if isinstance(right, ast.Tuple | ast.List) else [right]
                if not members or any(isinstance(member, ast.Name) for member in members):
                    raise self._refusal(right)
                return _joined(np.maximum, [self._equality(left, member) for member in members])
            case ast.NotEq() | ast.IsNot():
                return _negated(self._comparison(ast.Eq(), left, right))
            case ast.NotIn():
                return _negated(self._comparison(ast.In(), left, right))
        return self._ordered(_ORDER[type(op)], left, right)

    def _equality(self, left: ast.expr, right: ast.expr) -> _Term:
        if isinstance(left, ast.Constant):
            left, right = right, left
        match right:
            case ast.Constant(None):
                name = self._column(left)
                return lambda cells: 1.0 * (cells.texts(name) == "")
            case ast.Constant(bool(value)):
                return self._condition(left) if value else _negated(self._condition(left))
            case ast.Constant(str(text)) if not _DATE.fullmatch(text):
                name = self._column(left)
                return lambda cells: cells.equals(name, text)
            case ast.Constant(int(value)) if value >= 2**53:  # An id, which a float would round.
                return self._equality(left, ast.Constant(str(value)))
            case ast.Name() if isinstance(left, ast.Name):
                names = self._column(left), self._column(right)
                return lambda cells: _same_texts(*map(cells.texts, names))
        return self._ordered(operator.eq, left, right)

    def _ordered(self, compare: Callable[..., Any], *sides: ast.expr) -> _Term:
        has_text = any(isinstance(getattr(side, "value", None), str) for side in sides)
        left, right = map(self._time, sides) if has_text else self._operands(*sides)

        def truth(cells: Cells) -> Array:
            first, second = left(cells), right(cells)
            return np.where(np.isnan(first) | np.isnan(second), UNKNOWN, compare(first, second))

        return truth

    def _time(self, node: ast.expr) -> _Term:
        match node:
            case ast.Constant(str(text)):
                return lambda cells: cells.moment(text)
        name = self._column(node)
        return lambda cells: cells.times(name)

    def _operands(self, *nodes: ast.expr) -> list[_Term]:
        """Times may meet only other times, so that a date without its quotes is no subtraction."""
        if not all(isinstance(node, ast.Name) for node in nodes):
            return [self._number(node) for node in nodes]
        return [operator.methodcaller("numbers_or_times", self._column(node)) for node in nodes]

    def _number(self, node: ast.expr) -> _Term:
        match node:
            case ast.Constant(int(value) | float(value)):
                number = float(value)
                return lambda cells: number
            case ast.UnaryOp(ast.USub(), operand):
                term = self._number(operand)
                return lambda cells: -term(cells)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _joined(_ARITHMETIC[type(op)], self._operands(left, right))
        name = self._column(node)
        return lambda cells: cells.numbers(name)

    def _column(self, node: ast.expr) -> str:
        if not isinstance(node, ast.Name):
            raise self._refusal(node)
        self.columns.append(self._quoted.get(node.id, node.id))
        return self.columns[-1]

    def _refusal(self, node: ast.expr) -> InputError:
        part = re.sub(r"__column\d+__", lambda m: self._quoted.get(m[0], m[0]), ast.unparse(node))
        return InputError(f"--where {self._text!r:.200} cannot use {part!r:.60} there. {_ADVICE}")


def _joined(join: Callable[..., Any], terms: list[_Term]) -> _Term:
    return lambda cells: reduce(join, (term(cells) for term in terms))


def _negated(term: _Term) -> _Term:
    return lambda cells: 1 - term(cells)


def _same_texts(first: Array, second: Array) -> Array:
    return np.where((first == "") | (second == ""), UNKNOWN, first == second)
