"""Moves numbers between the vectors of a bound graph, inside a kernel."""

import numpy as np

from ...compile.reading.output_expressions import Formulas
from ...solvers.arrays import Floats, Ints
from ...solvers.jit.structs import Indices, Struct, Vector, in_python
from ...solvers.jit.vectors import each
from ...solvers.tapes import TapeCall


class Transfer(Struct):
    """`target[to] = source[at]`."""

    _target: Vector
    _to: Indices
    _source: Vector
    _at: Indices

    def __init__(self, target: Floats, to: Ints, source: Floats, at: Ints) -> None:
        self._target, self._source = target, source
        self._to, self._at = np.array(to, np.int64), np.array(at, np.int64)

    def run(self) -> None:
        for k in each(self._to):
            self._target[self._to[k]] = self._source[self._at[k]]


class Evaluator(Struct):
    """It evaluates some `Formulas`, whose arguments are at these places in a table."""

    results: Vector
    _arguments: Vector
    _gather: Transfer
    has_tape: bool
    _tape: TapeCall
    #: A tape also has a row for an objective.
    _rows: Vector

    def __init__(self, formulas: Formulas, table: Floats, places: Ints) -> None:
        self._formulas, self._arguments, self._rows = (
            formulas,
            np.empty(len(places)),
            np.zeros(len(formulas) + 1),
        )
        self.results, self._gather = (
            self._rows[:-1],
            Transfer(self._arguments, np.arange(len(places)), table, places),
        )
        if (tape := formulas.as_call()) is not None:
            self.has_tape, self._tape = True, tape
            tape.fold()

    def run(self) -> None:
        self._gather.run()
        if self.has_tape:
            self._tape.run(self._arguments, self._rows)
        else:
            self._run()

    @in_python
    def _run(self) -> None:
        self.results[:] = self._formulas.values(self._arguments[:, None])[:, 0]
