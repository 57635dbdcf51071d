"""A bound graph's whole way from its inputs to its outputs, as one kernel."""

from functools import partial

import numpy as np

from ...compile.blocks.compiled import CompiledGraph
from ...solvers import Solver
from ...solvers.arrays import Floats, positions
from ...solvers.check.conditioning import Conditioning
from ...solvers.check.posing import with_own_data
from ...solvers.ipm.driver import KERNEL as BARRIER_KERNEL
from ...solvers.jit.struct_kernel import StructKernel
from ...solvers.jit.structs import Struct, Vector, opened
from ...solvers.repeated import RepeatedSolver
from .nlp_numbers import NLPNumbers
from .table import Table
from .transfers import Evaluator, Transfer

#: What the kernel returns. Only after the first must a full solve be made.
DECLINED, SOLVED, SOLVED_SLOWLY = range(3)


class Shortcut(Struct):
    """It lasts as long as the same variables are free."""

    is_warm: bool
    solver: RepeatedSolver
    _numbers: Evaluator
    _guards: Vector
    _outputs: Evaluator
    _fix_inputs: Transfer
    _set_numbers: Transfer
    _set_guesses: Transfer
    _load_state: Transfer
    _store_state: Transfer

    def __init__(self, numbers: NLPNumbers, table: Table) -> None:
        self.table, self._nlp_numbers = table, numbers
        variables, rows, expressions, _, guards = numbers
        self._numbers, self._outputs = table.evaluator([*expressions, *guards]), table.output_evaluator
        self._guards, self._fix_inputs = self._numbers.results[len(expressions) :], table.fix_inputs
        #: The places of the solver's state in the table's.
        self.state_places = table.state_places(variables, rows)

    def take_over(self, compiled: CompiledGraph, solver: Solver, x: Floats) -> None:
        """Go on in the units of a full solve that has just ended at x."""
        assert isinstance(compiled.conditioning, Conditioning)
        self._new_solver = partial(
            RepeatedSolver, with_own_data(compiled.nlp), compiled.conditioning, solver, x
        )
        self.renew()

    def renew(self) -> None:
        """Begin again with the pivots and the units that were taken over."""
        table, (variables, _, _, places, _) = self.table, self._nlp_numbers
        repeated = self.solver = self._new_solver()
        self._set_numbers = Transfer(repeated.numbers, places, self._numbers.results, np.arange(len(places)))
        guessed = positions(variables, len(table.values))[table.guessed]
        self._set_guesses = Transfer(
            repeated.cold, guessed[guessed >= 0], table.guesses, np.flatnonzero(guessed >= 0)
        )
        own = np.arange(len(self.state_places))
        self._load_state = Transfer(repeated.state, own, table.state, table.shifted(self.state_places))
        self._store_state = Transfer(table.state, self.state_places, repeated.state, own)

    def twin(self) -> Shortcut:
        """Return another with a table of its own. It gives the same answers while both are as new."""
        other = Shortcut(self._nlp_numbers, self.table.twin())
        other._new_solver = self._new_solver
        other.renew()
        return other

    def suits_threads(self) -> bool:
        """Whether a twin would give the same answers, and would run none of the user's code."""
        return self.solver.is_as_new() and self._numbers.has_tape and self._outputs.has_tape

    def solve(self) -> int:
        self._numbers.run()
        for guard in self._guards:
            if not guard >= 0:
                return DECLINED
        self._set_numbers.run()
        self._set_guesses.run()
        self._load_state.run()
        if not self.solver.solves(self.is_warm):
            return DECLINED
        self._store_state.run()
        self._fix_inputs.run()
        self._outputs.run()
        return SOLVED_SLOWLY if self.solver.is_slowed else SOLVED


_open = opened(Shortcut)


def _solve(address: int) -> int:
    return _open(address).solve()


#: Runs `Shortcut.solve`.
KERNEL = StructKernel(_solve)


def kernels_are_ready() -> bool:
    """They are not if Numba is turned off."""
    return BARRIER_KERNEL.ready() and KERNEL.ready()
