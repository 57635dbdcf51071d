"""A closed loop as a linear system, with its nonlinear remainders as inputs.

About a reference point, each atom is its tangent plus a remainder. Once the atoms are eliminated, every
quantity of the step is linear in a vector of *causes*, which has a place for each row of the program: the
deviations of the inputs, and then those of the atoms' remainders.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from ...solvers.arrays import Bools, Floats, Ints
from .closed_loop import ClosedLoop
from .enclosure import Zonotopes, kernel
from .enclosure.enclosure import inverses
from .enclosure.forms import needed_rows
from .enclosure.program import Program
from .enclosure.rounding import EPSILON, UPWARD
from .responses import spectral_radius

_NEWTON_STEPS = 20  # it begins near the equilibrium, so needing more means that it has failed
_NEWTON_TOLERANCE = 1e-11  # on a step, relative to the size and the scale of each entry
# A state that passes on all of a change in itself, to within this, is a running total.
_NEUTRAL = 1e-7


class Gains(NamedTuple):
    """A matrix that is known to within `doubt`, entry by entry."""

    value: Floats
    doubt: Floats

    def substituted(self, columns: Ints, addition: Floats, roundoff: float) -> Gains:
        """Return the gains for causes that exceed the new ones, in these columns, by `addition @ new`."""
        value = self.value + self.value[:, columns] @ addition
        doubt = (self.doubt[:, columns] + roundoff * np.abs(self.value[:, columns])) @ np.abs(addition)
        return Gains(value, (self.doubt + doubt + EPSILON * np.abs(value)) * UPWARD)


class LoopProgram:
    """A loop's step as one program, whose inputs are the entries, then any unknowns, and then the noise.

    Its outputs are those of the loop's enclosure, and then the residuals of the unknowns' equations.
    """

    def __init__(self, loop: ClosedLoop, near: Floats) -> None:
        """`near` holds a typical value of each entry."""
        self.loop, step = loop, loop.enclosure
        outputs = [*step.output_rows, *step.equation_rows]
        noise = [row for row in needed_rows(step.atoms, outputs) if step.atoms[row].kind == kernel.NOISE]
        self.program = Program(step.atoms, step.input_rows + step.unknown_rows + noise, outputs, jumps=False)
        #: The places of each kind of input, and those of the residuals among the outputs.
        ends = np.cumsum([loop.n_moving, len(loop.constants), len(step.unknown_rows)])
        _, self.constants, self.unknowns, self.noise = np.split(np.arange(self.program.n_inputs), ends)
        self.equations = np.arange(len(step.output_rows), len(outputs))
        ranges = np.array([(step.atoms[row].floor, step.atoms[row].ceiling) for row in noise]).reshape(-1, 2)
        self.noise_ranges = Zonotopes.box(*ranges.T[:, None])
        #: The entries that must come to rest. The others are totals, which nothing reads and nothing limits.
        self.moving = np.flatnonzero(~self._totals(near))
        self.weights: Floats = self.program.weights.toarray()
        #: The relative error of any sum of products here.
        self.roundoff = (self.program.n_rows + 16) * EPSILON

    def _totals(self, near: Floats) -> Bools:
        loop, program, limits = self.loop, self.program, self.loop.problem.limits
        n, totals = len(limits.lower), np.zeros(self.loop.n_moving, bool)
        nudges = np.append(loop.scales[:n], np.zeros(len(near) - n))[None]
        nudged = Zonotopes.box(near - _NEUTRAL * nudges, near + _NEUTRAL * nudges, range(n))
        gains = loop.enclosure(nudged).generators[0, :n, :n].diagonal() / nudged.generators[0].diagonal()
        totals[:n] = np.isinf(limits.lower) & np.isinf(limits.upper) & (np.abs(gains - 1) < _NEUTRAL)
        if not totals.any():
            return totals
        # Entry (i, j) is set if row j reads row i. An unknown counts as reading its equation.
        code, equations = program.code, program.outputs[self.equations]
        reads = csr_array((np.ones(len(code.sources)), code.sources, code.first_terms), program.weights.shape)
        solves = csr_array((np.ones(len(equations)), (equations, self.unknowns)), (program.n_rows,) * 2)
        reaches = np.isfinite(dijkstra((program.owners @ reads).T + solves, indices=range(n)))
        checked = program.outputs[loop.outputs.checked].reshape(-1, n + len(limits.names) - limits.n_bounds)
        curved = program.n_inputs + np.flatnonzero(program.is_curved)
        others = program.outputs[n : loop.outputs.inputs.stop]
        for _ in range(n):
            needed = [curved, others, checked[:, n:].ravel(), checked[:, :n][:, ~totals[:n]].ravel()]
            totals[:n] &= ~reaches[:, np.concatenate(needed)].any(axis=1)
        return totals

    def point(self, entries: Floats) -> Floats:
        """Complete the entries with the unknowns that they lead to, and the middle of the noise."""
        unknowns = self.loop.enclosure(Zonotopes.box(entries[None], entries[None])).center
        return np.concatenate([entries, unknowns[0, self.loop.outputs.unknowns], self.noise_ranges.center[0]])

    def equilibrium(self, point: Floats) -> Tangent | None:
        """Find by Newton's method where the loop rests, with the constants of this point."""
        point, columns = point.copy(), np.append(self.moving, self.unknowns)
        rows = self.program.outputs[np.append(self.moving, self.equations)]
        own = np.eye(len(columns)) * (np.arange(len(columns)) < len(self.moving))
        scales = np.append(self.loop.scales[self.moving], self.loop.enclosure.unknown_scales)
        for _ in range(_NEWTON_STEPS):
            tangent = Tangent(self, point)
            slopes = tangent.slopes_of_step() - own
            move = inverses(slopes) @ (tangent.values[rows] - own @ point[columns])
            if not (tangent.is_defined and np.isfinite(move).all()):
                break
            if (np.abs(move) <= _NEWTON_TOLERANCE * (scales + np.abs(point[columns]))).all():
                return tangent
            point[columns] -= move
        return None


class Tangent:
    """The program about one point: rows = K @ rows + causes, for a strictly lower triangular K."""

    def __init__(self, whole: LoopProgram, point: Floats, chords: Floats | None = None) -> None:
        """Any slope of a form serves. Where `chords` has a finite one, it replaces the derivative."""
        self.whole, self.point = whole, point.copy()
        record = whole.program.record(point[None], point[None])
        self.is_defined = not np.isnan(whole.loop.excesses(record.outputs)[0, -1])
        # What is undefined here lies in a branch that is not taken, or else leaves the step undefined.
        self.values: Floats = np.nan_to_num(record.rows[0, :, kernel.CENTER])
        slopes = (record.forms[0, :, kernel.FLATTEST] + record.forms[0, :, kernel.STEEPEST]) / 2
        if chords is not None:
            slopes = np.where(np.isfinite(chords), chords, slopes)
        self.slopes: Floats = np.nan_to_num(slopes, posinf=0.0, neginf=0.0)
        self._matrix = whole.program.owners @ (self.slopes[:, None] * whole.weights)

    @cached_property
    def _sizes(self) -> Floats:
        """What K would be if nothing cancelled in it."""
        return np.asarray(self.whole.program.owners @ np.abs(self.slopes[:, None] * self.whole.weights))

    @property
    def spectral_radius(self) -> float:
        """Of the loop's step, without its running totals."""
        whole, n = self.whole, len(self.whole.moving)
        slopes = self.slopes_of_step()
        transition = slopes[:n, :n] - slopes[:n, n:] @ inverses(slopes[n:, n:]) @ slopes[n:, :n]
        return spectral_radius(transition, whole.loop.scales[whole.moving])

    def slopes_of_step(self) -> Floats:
        """Return the derivatives of the next state and the equations, by the state and the unknowns."""
        whole = self.whole
        rows = np.eye(whole.program.n_rows)[whole.program.outputs[np.append(whole.moving, whole.equations)]]
        return self.solved(rows)[:, np.append(whole.moving, whole.unknowns)]

    def solved(self, observed: Floats) -> Floats:
        """Return `observed @ (I − K)⁻¹`."""
        return _substitution(self._matrix, observed)

    def gains(self, observed: Floats) -> Gains:
        """The same with its rounding, and with that of the weights, by the backward error of substitution."""
        value, roundoff = self.solved(observed), self.whole.roundoff
        defect = roundoff * (np.abs(observed) + np.abs(value) + np.abs(value) @ self._sizes)
        # The factor of 2 covers the rounding of this bound itself.
        return Gains(value, 2 * _substitution(self._sizes, defect))

    def remainders(self) -> tuple[Floats, Floats]:
        """Return the causes that give exactly the reference values, and a bound on their rounding."""
        sizes = np.abs(self.values)
        return self.values - self._matrix @ self.values, self.whole.roundoff * (sizes + self._sizes @ sizes)


def _substitution(matrix: Floats, observed: Floats) -> Floats:
    solution = solve_triangular(-matrix, observed.T, "T", lower=True, unit_diagonal=True, check_finite=False)
    return np.asarray(solution.T)
