"""Solves and checks one NLP again and again with new numbers, inside a kernel.

It is a shortcut. It keeps the units of a solve that has been made in full, and vouches only for an answer
that passes the check at once as a minimum. For any other, its caller must make a full solve.
"""

import numpy as np

from .arrays import Floats, largest
from .check.conditioning import COMFORTABLE, Conditioning
from .check.in_kernel import KernelCheck
from .check.optimality import tolerance_for
from .check.posing import posed_copies
from .interface import Solver
from .ipm.driver import KERNEL, Run
from .ipm.first_point import Start
from .ipm.progress import Progress
from .ipm.termination import OPTIMAL
from .jit.calls import call_kernel
from .jit.structs import Matrix, Struct, Vector
from .jit.vectors import each
from .kkt.direct import DirectSystem
from .kkt.schur import SchurSystem
from .nlp import BlockNLP, Units
from .schur import cold_barriers, has_many_bounds
from .start import BOUND_PUSH, WarmStart, push_inside, starting_point

# Warm starts, in the order in which they are tried: the barrier, the push off the bounds, and the most
# iterations. The first is Newton's method, which is quickest while the same bounds stay active.
_WARM_STARTS = ((0.0, 1e-7, 6), (1e-4, 1e-3, 40))
# A cold start that needs more iterations is left to the full solve, which has other starts to try.
_COLD_PATIENCE = 150


class RepeatedSolver(Struct):
    """Its vectors are in the model's units. The NLP must be one block, with no border."""

    #: The block's data, and then the lower and upper bounds of the variables and of the rows.
    numbers: Vector
    #: The variables of a cold start.
    cold: Vector
    #: The start of a warm solve, and then its answer: the variables, the multipliers and the reduced
    #: gradient.
    state: Vector
    iterations: int
    _x: Vector
    _y: Vector
    _z: Vector
    _data: Vector
    #: The solver's bounds are the model's times these factors, or else infinite where it leaves one out.
    _bounds: Vector
    _posed_bounds: Vector
    _bound_factors: Vector
    _idle_bounds: Vector
    #: The solver's bounds on the rows, and 1 for each row that the run takes for an equality.
    _row_lower: Vector
    _row_upper: Vector
    _is_equality: Vector
    #: 1 for each of the `cold_barriers` that is adaptive.
    _cold_barriers: Vector
    #: If the full solve had to be repaired or polished, a cold one is followed by a warm one from its answer.
    _needs_polish: bool
    _units: Vector
    _multiplier_units: Vector
    _objective_unit: float
    #: The largest variable of the full solve, in those units.
    _level: float
    _most_iterations: float
    _warm_starts: Matrix
    _run: Run
    _run_address: int
    _run_kernel: int
    _check: KernelCheck
    #: Whether the run and the check evaluate the same tapes in the same units.
    _shares_functions: bool
    #: How far the answer is from the run's last iterate, once it is within the model's bounds.
    _moves: Vector

    @np.errstate(all="ignore")
    def __init__(self, nlp: BlockNLP, conditioning: Conditioning, solver: Solver, x: Floats) -> None:
        """The NLP has just been solved from its start, with this conditioning, and x is the answer."""
        n, m, (batch,) = len(nlp.lower), len(nlp.row_lower), nlp.batches
        units = conditioning.units or Units(np.ones(n), np.ones(m), 1.0)
        own, posed = posed_copies(nlp, conditioning)
        self._units, self._objective_unit = np.array(units.variables), units.objective
        self._multiplier_units, self._level = units.objective / units.rows, largest(x / units.variables)
        first_point = starting_point(posed)
        self.cold, self.state = first_point * units.variables, np.zeros(2 * n + m)
        self._x, self._y, self._z = np.split(self.state, [n, n + m])

        self.numbers = np.concatenate([batch.data[:, 0], *_bounds_of(own)])
        self._data, self._bounds = np.split(self.numbers, [len(batch.data)])
        self._posed_bounds = np.concatenate(_bounds_of(posed))
        self._bound_factors = 1 / np.concatenate([units.variables] * 2 + [units.rows] * 2)
        self._idle_bounds = np.where(np.isinf(self._posed_bounds), self._posed_bounds, 0.0)
        for copy, bounds in (own, self._bounds), (posed, self._posed_bounds):
            copy.lower, copy.upper, copy.row_lower, copy.row_upper = np.split(bounds, [n, 2 * n, 2 * n + m])
        self._row_lower, self._row_upper = posed.row_lower, posed.row_upper
        self._is_equality = (posed.row_lower == posed.row_upper).astype(float)

        start = Start(WarmStart(np.empty(n), np.empty(m), np.empty(n), 0.0, BOUND_PUSH))
        tightening = conditioning.tightening * conditioning.polish
        tol, self._needs_polish = solver.tightened(tightening).tol, tightening < 1
        self._kkt = _system_for(posed, first_point)
        self._cold_barriers = np.array(cold_barriers(has_many_bounds(posed)), float)
        self._run, self._run_kernel = Run(posed, self._kkt, start, tol, Progress(None, 0)), KERNEL.address
        self._run_address = self._run.address
        self._most_iterations, self._warm_starts = solver.max_iter, np.array(_WARM_STARTS)
        self._check = KernelCheck(own, self._units, tolerance_for(solver.tol), conditioning.cost)
        self._shares_functions = self._check.nlp.has_tapes and conditioning.units is None
        self._moves = np.empty(n)
        for functions in self._run.loop.problem.functions, self._check.nlp:
            if functions.has_tapes:
                functions.tapes.fold()

    @property
    def is_slowed(self) -> bool:
        """Whether its factors are MUMPS's, which a kernel reaches only through Python."""
        return not self._run.loop.steps.newton.system.is_direct

    def is_as_new(self) -> bool:
        """Whether it still has its first pivots, and they need no Python. Only Python runs it."""
        return self._kkt.direct is not None and not self._kkt.direct.has_adapted

    def is_strained(self) -> bool:
        """Whether a hard solve has made it leave its first pivots. Only Python runs it."""
        return self._kkt.is_strained

    def solves(self, is_warm: bool) -> bool:
        """Solve for the present `numbers`. If that gives False, the `state` is spoilt."""
        run, posed = self._run, self._posed_bounds
        run.loop.problem.functions.set_data(self._data)
        self._check.nlp.set_data(self._data)
        for k in each(posed):
            posed[k] = self._bounds[k] * self._bound_factors[k] + self._idle_bounds[k]
        if not self._has_the_same_kinds_of_bounds():
            return False
        self.iterations = 0
        if is_warm and largest(self.state) < np.inf and self._finds_warm_answer():
            return True
        if not self._finds_cold_answer():
            return False
        # An answer of quite another size should be found in units of its own.
        level = largest(run.loop.steps.now.x)
        if level > COMFORTABLE * self._level or self._level > COMFORTABLE * level:
            return False
        return not self._needs_polish or self._finds_warm_answer()

    def _finds_warm_answer(self) -> bool:
        start = self._run.start
        start.is_warm, self._run.adaptive = True, False
        for i in each(self._x):
            start.x[i] = self._x[i] / self._units[i]
            start.bound_multipliers[i] = self._z[i] * self._units[i] / self._objective_unit
        for j in each(self._y):
            start.multipliers[j] = self._y[j] / self._multiplier_units[j]
        for attempt in range(len(self._warm_starts)):
            start.barrier, start.push = self._warm_starts[attempt, 0], self._warm_starts[attempt, 1]
            if self._finds_answer(self._warm_starts[attempt, 2]):
                return True
        return False

    def _has_the_same_kinds_of_bounds(self) -> bool:
        """The run's arrays were made for the finite bounds and the equalities of the full solve."""
        for k in each(self._posed_bounds):
            bound, idle = self._posed_bounds[k], self._idle_bounds[k]
            if not (bound == idle if np.isinf(idle) else np.isfinite(bound)):
                return False
        for j in each(self._is_equality):
            if (self._row_lower[j] == self._row_upper[j]) != (self._is_equality[j] > 0):
                return False
        return True

    def _finds_cold_answer(self) -> bool:
        start = self._run.start
        start.is_warm, start.push = False, BOUND_PUSH
        for i in each(self._x):
            start.x[i] = self.cold[i] / self._units[i]
        for attempt in range(len(self._cold_barriers)):
            self._run.adaptive = self._cold_barriers[attempt] > 0
            if self._finds_answer(float(_COLD_PATIENCE)):
                return True
        return False

    def _finds_answer(self, patience: float) -> bool:
        run, model = self._run, self._check.nlp
        run.progress.patience = min(patience, self._most_iterations - self.iterations)
        status = call_kernel(self._run_kernel, (self._run_address,))
        self.iterations += run.progress.iterations
        if status != OPTIMAL or not run.is_minimum:
            return False
        problem, now = run.loop.problem, run.loop.steps.now
        for i in each(self._x):
            self._x[i] = np.minimum(np.maximum(now.x[i] * self._units[i], model.lower[i]), model.upper[i])
            self._moves[i] = self._x[i] - now.point.x[i]
        for j in each(self._y):
            self._y[j] = (
                now.y[j] * problem.row_scales[j] / problem.objective_scale * self._multiplier_units[j]
            )
        if self._shares_functions and largest(self._moves) == 0:
            self._check.copy_point(now.point)
        else:
            self._check.move_to(self._x)
        return self._check.shortfall(self._y, self._z) <= 1


def _system_for(nlp: BlockNLP, start: Floats) -> SchurSystem:
    """Its pivots are chosen at once, so that they do not depend on which solve comes first."""
    system = SchurSystem(nlp, "explicit")
    if (tapes := nlp.tapes()) is not None:
        direct, derivatives = DirectSystem(nlp), np.empty(len(nlp.lower) + len(tapes.rows))
        tapes.derivatives(push_inside(start, nlp.lower, nlp.upper), derivatives)
        system.may_be_direct = direct.choose_pivots(derivatives[len(nlp.lower) :], unrolls=True)
        system.direct = direct if system.may_be_direct else None
    return system


def _bounds_of(nlp: BlockNLP) -> list[Floats]:
    return [nlp.lower, nlp.upper, nlp.row_lower, nlp.row_upper]
