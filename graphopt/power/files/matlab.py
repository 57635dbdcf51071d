"""The little of MATLAB that case files use: matrices, and arithmetic that rescales their columns.

Nothing is run: a statement is either understood exactly, or refused, or leaves its variable unknown.
"""

import ast
import math
import operator
import re
import warnings
from array import array
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Floats
from .workspace import Workspace

# These never backtrack, and take a comment or a brace even if it is not closed, so that time stays linear.
_STRING = r"""'(?<![\w\])}.']')(?:[^'\n]++|'')*+'|"[^"\n]*+\""""
_INDENTED_BLOCK_COMMENT = re.compile(r"\n[ \t]++%\{")
_BLOCK_COMMENT = r"%(?<![^\n]%)\{[ \t]*+\n(?s:.*?)(?:^[ \t]*+%\}[ \t]*+$|(?P<unclosed>\Z))"
#: Strings, comments and continuations. Each choice begins with a plain character, to which a search can skip.
_NOT_CODE = re.compile(rf"{_STRING}|{_BLOCK_COMMENT}|%.*|#.*|\.\.\..*\n?", re.MULTILINE)
_STATEMENT = re.compile(rf"(?:[\w ]++|{_STRING}|\[[^\[\]]*+\]|\{{(?:{_STRING}|[^{{}}])*+\}}?|[^;\n])++")
_ASSIGNMENT = re.compile(r"([^=]++)=(?!=)\s*+(.+)", re.DOTALL)
#: Stands for a line break after "...", so that lines can still be counted.
_JOINED = "\f"
#: In characters. It bounds the time and the recursion of Python's parser.
_LONGEST_EXPRESSION = 500
#: In numbers. A row is split into a list of strings, which takes many times its own memory.
_LONGEST_ROW = 200_000
#: Of line breaks, semicolons and quotes.
MOST_MARKS = 3_000_000
#: A few statements can make a huge matrix. So each number that they compute counts 1 towards this limit.
MOST_WORK = 50_000_000
#: A number that is written out must be parsed, and counts so many.
_WRITTEN = 5
#: A statement or an operation runs in Python, and counts so many.
_OPERATION = 500

#: What these functions return, in order.
_INDICES = {
    "idx_bus": [*range(1, 5), *range(1, 18)],
    "idx_brch": [*range(1, 12), *range(14, 20), 12, 13, 20, 21],
    "idx_gen": [*range(1, 11), *range(22, 26), *range(11, 22)],
    "idx_cost": [1, 2, *range(1, 6)],
    "idx_ct": [1, 2, 3, *range(1, 7), 4, 5, 6, 1, 2, 3, 7, 7, 8, *range(1, 7), 9, 10, -1, -2],
}
_COLUMNS = (
    "PQ PV REF NONE",
    "BUS_I BUS_TYPE PD QD GS BS BUS_AREA VM VA BASE_KV ZONE VMAX VMIN",
    "F_BUS T_BUS BR_R BR_X BR_B RATE_A RATE_B RATE_C TAP SHIFT BR_STATUS ANGMIN ANGMAX",
    "GEN_BUS PG QG QMAX QMIN VG MBASE GEN_STATUS PMAX PMIN PC1 PC2 QC1MIN QC1MAX QC2MIN QC2MAX "
    "RAMP_AGC RAMP_10 RAMP_30 RAMP_Q APF",
    "MODEL STARTUP SHUTDOWN NCOST COST",
    "PW_LINEAR POLYNOMIAL",
    "CT_LABEL CT_PROB CT_TABLE CT_ROW CT_COL CT_CHGTYPE CT_NEWVAL",
    "CT_TBUS CT_TGEN CT_TBRCH CT_TAREABUS CT_TAREAGEN CT_TAREABRCH CT_TLOAD CT_TAREALOAD CT_TGENCOST "
    "CT_TAREAGENCOST",
    "CT_REP CT_REL CT_ADD",
    "CT_LOAD_ALL_PQ CT_LOAD_FIX_PQ CT_LOAD_DIS_PQ CT_LOAD_ALL_P CT_LOAD_FIX_P CT_LOAD_DIS_P",
)
_PRINTING = "disp", "fprintf", "warning", "clc"
_CONSTANTS = {
    "pi": np.pi,
    "Inf": np.inf,
    "inf": np.inf,
    "NaN": np.nan,
    "nan": np.nan,
    "true": 1.0,
    "false": 0.0,
}
_FUNCTIONS: dict[str, Callable[[Floats], Floats]] = {
    name: getattr(np, name) for name in ("sqrt", "sin", "cos", "tan", "asin", "acos", "atan", "exp", "abs")
}
# Python's @ and // stand for .* and ./, which have the same precedence.
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.MatMult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.truediv,
    ast.Pow: operator.pow,
}


class Script(Workspace):
    """The variables that a file's statements leave. Its outputs are those of its line `function`."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self.text = text
        self.values |= {name: np.full((1, 1), value) for name, value in _CONSTANTS.items()}
        #: The line of each variable's assignment, and then those of the rows of a matrix that is written out.
        self.lines: dict[str, list[int]] = {}
        #: For each open `if`, whether its statements count.
        self._conditions: list[bool] = []
        self._has_returned, self._work = False, 0
        for line, statement in takewhile(lambda _: not self._has_returned, _statements(text)):
            self._line = line
            try:
                self._spend(_OPERATION)
                with np.errstate(all="ignore"):
                    self._run(statement)
            except (ValueError, SyntaxError, IndexError, OverflowError, RecursionError, MemoryError) as error:
                shown = " ".join(statement[:200].split())
                cause = str(error) if isinstance(error, ModelError) else f"cannot apply `{shown[:60]}`"
                failure = ModelError(f"line {self._line}: {cause}")
                if (name := _sole_target(statement)) is None or self._work > MOST_WORK:
                    raise failure from None
                self.values.pop(name, None)
                self.failures.setdefault(name, failure)
        if self._conditions:
            raise ModelError(f"line {self._line}: an `if` has no `end`")

    def place_of(self, name: str, row: int) -> str:
        lines = self.lines.get(name, [1])
        return f"line {lines[row + 1] if row + 1 < len(lines) else lines[0]}"

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > MOST_WORK:
            raise ModelError("the file computes or lists more numbers than the limit allows")

    def _run(self, statement: str) -> None:
        is_skipped = self._conditions[-1:] == [False]
        word, _, rest = statement.replace("\t", " ").replace("(", " (", 1).partition(" ")
        if word in ("if", "for", "while", "switch", "try") and is_skipped:
            self._conditions.append(False)
        elif word == "if":
            self._conditions.append(bool(self._evaluated(rest).item()))
        elif word in ("end", "endif", "endfunction"):
            self._conditions[-1:] = []
        elif word in ("else", "elseif"):
            raise ValueError
        elif is_skipped or (word in _PRINTING and "=" not in re.sub(_STRING, "", rest)):
            pass
        elif word == "function" and not self.outputs:
            self.outputs = re.findall(r"\w+", rest[:_LONGEST_EXPRESSION].rpartition("=")[0])
        elif word == "define_constants":
            self.values |= {
                name: np.full((1, 1), place + 0.0)
                for names in _COLUMNS
                for place, name in enumerate(names.split(), 1)
            }
        elif word == "return" and not self._conditions:
            self._has_returned = True
        elif found := _ASSIGNMENT.fullmatch(statement):
            self._assign(found[1].rstrip(), found[2])
        else:
            raise ValueError

    def _assign(self, target: str, source: str) -> None:
        if len(target) > _LONGEST_EXPRESSION:
            raise ValueError
        if target.startswith("[") and source.removesuffix("()") in _INDICES:
            pairs = zip(re.findall(r"\w+|~", target), _INDICES[source.removesuffix("()")], strict=False)
            self.values |= {name: np.full((1, 1), index + 0.0) for name, index in pairs}
        elif re.fullmatch(r"[\w.]+", target):
            self.lines[target] = [self._line]
            if re.fullmatch(_STRING, source) or _is_cell_array(source):
                self.values[target] = source[1:-1]
            elif source in ("struct", "struct()") and not any(
                name.startswith(f"{target}.") for name in self.values
            ):
                pass
            elif re.fullmatch(r"\[[^\[\]]*+\]", source):
                self.values[target] = self._matrix(source[1:-1], self.lines[target])
            else:
                self.values[target] = self._evaluated(source).copy()
            self.failures.pop(target, None)
        elif isinstance(call := _parsed(target), ast.Call):
            matrix, value = self._named(call.func), self._evaluated(source)
            places = self._places(matrix, call.args)
            if value.size != 1 and value.shape != matrix[places].shape:
                raise ValueError
            matrix[places] = value
        else:
            raise ValueError

    def _matrix(self, text: str, lines: list[int]) -> Floats:
        numbers, width, height = array("d"), 0, 0
        for line in text.split("\n"):
            for cells in filter(
                None, (row.replace(",", " ").split(None, _LONGEST_ROW) for row in line.split(";"))
            ):
                if len(cells) > _LONGEST_ROW:
                    raise ModelError(f"this row has more than the limit of {_LONGEST_ROW:,} numbers")
                self._spend(_WRITTEN * len(cells))
                try:
                    numbers.fromlist(list(map(float, cells)))
                except ValueError:
                    numbers.fromlist(list(map(self._cell, cells)))
                lines.append(self._line)
                width, height = width or len(cells), height + 1
                if len(cells) != width:
                    raise ModelError(f"this row has {len(cells)} numbers, and the first has {width}")
            self._line += 1 + line.count(_JOINED)
        return np.array(numbers).reshape(height, width)

    def _cell(self, text: str) -> float:
        # A change table has several names in each of its many rows, and these need no parsing.
        if isinstance(named := self.values.get(text), np.ndarray) and named.size == 1:
            return float(named.item())
        try:
            if text.isdecimal():
                return float(text)
            return float(self._evaluated(text).item())
        except ValueError, SyntaxError:
            self._spend(0)  # The cause may be the limit.
            raise ModelError(f"{text[:40]!r} is not a number") from None

    def _evaluated(self, text: str) -> Floats:
        return self._value(_parsed(text))

    def _value(self, node: ast.expr) -> Floats:
        self._spend(_OPERATION)
        match node:
            case ast.Constant(int(number) | float(number)) if not isinstance(number, bool):
                return np.full((1, 1), float(number))
            case ast.Name() | ast.Attribute():
                self._spend((found := self._named(node)).size)
                return found
            case ast.List(items):
                return np.hstack(list(map(self._value, items)))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                self._spend((value := self._value(operand)).size)
                return -value if isinstance(sign, ast.USub) else value
            case ast.BinOp(first, kind, second) if type(kind) in _OPERATORS:
                left, right = self._value(first), self._value(second)
                # Otherwise these would be operations of linear algebra, and MATLAB reads a^b^c from the left.
                scalars = {ast.Mult: 1 in (left.size, right.size), ast.Div: right.size == 1}
                scalars[ast.Pow] = left.size == right.size == 1 and "**" not in ast.unparse(second)
                if scalars.get(type(kind), True):
                    self._spend(math.prod(np.broadcast_shapes(left.shape, right.shape)))
                    return np.asarray(_OPERATORS[type(kind)](left, right))
            case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS and name not in self.values:
                self._spend((value := self._value(argument)).size)
                return _FUNCTIONS[name](value)
            case ast.Call(ast.Name("zeros" | "ones" as name), [rows, columns], []) if name not in self.values:
                shape = [int(self._value(side).item()) for side in (rows, columns)]
                self._spend(abs(math.prod(shape)))
                return np.full(shape, float(name == "ones"))
            case ast.Call(function, arguments, []):
                matrix = self._named(function)
                return np.asarray(matrix[self._places(matrix, arguments)])
        raise ValueError

    def _named(self, node: ast.expr) -> Floats:
        if (name := ast.unparse(node)) in self.failures:
            raise ModelError(f"{name} is unknown, because of {self.failures[name]}")
        if not isinstance(found := self.values.get(name), np.ndarray):
            raise ModelError(f"{name} is not a number, a matrix or a function that is known here")
        return found

    def _places(self, matrix: Floats, arguments: list[ast.expr]) -> Any:
        def indices(size: int, node: ast.expr) -> Any:
            if isinstance(node, ast.Constant) and node.value is Ellipsis:
                return np.arange(size)
            found = self._value(node).ravel()
            if not ((found >= 1) & (found <= size) & (found % 1 == 0)).all():
                raise IndexError
            return found.astype(int) - 1

        places = [indices(*pair) for pair in zip(matrix.shape, arguments, strict=True)]
        self._spend(math.prod(map(len, places)))
        return np.ix_(*places)


def _sole_target(statement: str) -> str | None:
    """Return the one variable or field that a statement assigns to, or None if it may do more than that."""
    found = re.match(r"([\w.]++)\s*+(?:[({][^=]*+)?=", statement)
    if found is None or "=" in re.sub(_STRING, "", statement[found.end() :]):
        return None
    return found[1]


def _is_cell_array(source: str) -> bool:
    if (source[0], source[-1]) != ("{", "}"):
        return False
    bare = re.sub(_STRING, "", source)
    return bare.count("{") == bare.count("}")


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Each with the number of its first line."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace(_JOINED, " ").replace("\xa0", " ")
    if sum(map(text.count, "\n;'\"")) > MOST_MARKS:
        raise ModelError(f"has more than the limit of {MOST_MARKS:,} line breaks, semicolons and quotes")

    def cleaned(found: re.Match[str]) -> str:
        if found["unclosed"] is not None:
            number = text.count("\n", 0, found.start()) + 1
            raise ModelError(f"line {number}: this %{{ has no %}}")
        if found[0].startswith(("'", '"')):
            return found[0]
        return _JOINED if found[0].startswith("...") else "\n" * found[0].count("\n")

    text = _INDENTED_BLOCK_COMMENT.sub("\n%{", text.lstrip(" \t"))
    text = _NOT_CODE.sub(cleaned, text)
    line, position = 1, 0
    for found in _STATEMENT.finditer(text):
        line += text.count("\n", position, found.start()) + text.count(_JOINED, position, found.start())
        position = found.start()
        if statement := found[0].strip():
            yield line, statement


def _parsed(text: str) -> ast.expr:
    """By Python's parser, after MATLAB's signs have been swapped for those that Python reads alike."""
    if len(text) > _LONGEST_EXPRESSION or re.search(r"\*\*|//|@", text):
        raise ValueError
    text = re.sub(r"\[[\w\s,]*\]", lambda found: "[" + ",".join(re.findall(r"\w+", found[0])) + "]", text)
    if re.search(r"\[[^\]]*[^\w,\]][^\]]*\]", text):
        raise ValueError
    for theirs, ours in (".*", "@"), ("./", "//"), ("^", "**"), (":", "..."), (_JOINED, " "):
        text = text.replace(theirs, ours)
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text.strip(), mode="eval").body
