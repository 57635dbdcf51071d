"""Shows that the solution which a proof encloses of an implicit step is the one that a simulation takes.

The stages Y of a step from x solve G(Y) = Y − x − A·h·f(Y) = 0, and there may be several solutions. A
simulation runs Newton's method, with shortened steps where need be, from Y = x. It reaches no other solution
if there is only one anywhere, or if it cannot leave a region that holds only one.
"""

from functools import cached_property

import numpy as np
from scipy.linalg import block_diag, eigh
from scipy.sparse.csgraph import connected_components

from ...solvers.arrays import Bools, Floats
from ..model.integrators import integrator_named
from ..model.problem import ControlProblem
from . import plant_steps
from .algebraic import reduced_jacobian
from .budget import Budget
from .enclosure import Builder, Zonotopes
from .enclosure.enclosure import inverses
from .enclosure.program import Program
from .enclosure.rounding import PAD

# "Anywhere" is within so many of a state's scales. Rounding leaves nothing of a step that ends further away.
_ANYWHERE = 1e18
# The room that is left below the limit on the logarithmic norm, for its rounding.
_NORM_MARGIN = 1e-6
# Newton's iterates are first assumed to miss the solution by these shares of a state's scale and its move.
_FIRST_MISS = 1e-9
_FIRST_MISS_SHARE = 0.1
# Slices of the held inputs are cut further while at most so many fail. With few states, a box is soon split.
_SLICES_PER_STATE = 0.5
# The share of its range by which a held value is moved, to see its effect.
_PROBE_SHARE = 1e-3
_INFLATION = 1.3  # the next miss that is assumed, as a multiple of what the last pass needed
_PASSES = 6  # after which the step counts as undefined, and its box is split
# The work of a pass, in the units of `Budget`. These were fitted to plants of 2, 4 and 32 states.
_WORK_PER_PASS = 5e-4  # for NumPy's calls
_WORK_PER_SLICE = 8e-6
_WORK_PER_ENTRY = 2.5e-7  # of each slice's matrix G′


class Uniqueness:
    """Both tests work in the states' scales, on bounds of the Jacobian of h·f."""

    def __init__(self, problem: ControlProblem) -> None:
        self._problem = problem
        self._butcher = np.array(integrator_named(problem.integrator).implicit_matrix)
        self._scales = problem.scales.states.scale
        #: Algebraic unknowns take part in a simulation's Newton steps, so only the first test holds for them.
        self._has_unknowns = bool(problem.algebraic_system.unknowns)
        with np.errstate(all="ignore"):
            self._everywhere = self._is_unique_everywhere(problem)

    def holds(self, x: Zonotopes, held: Zonotopes, stages: Zonotopes, budget: Budget) -> Bools:
        """For each set, return whether a simulation from x reaches no solution but that in `stages`.

        `held` has the signals and then the inputs.
        """
        enclosed = stages.defined & (self._everywhere or not self._has_unknowns)
        if not self._everywhere and enclosed.any():
            enclosed[enclosed] = self._confines_newton(
                budget, *(part.sets(enclosed) for part in (x, held, stages))
            )
        return enclosed

    @cached_property
    def _change(self) -> Program:
        builder, problem = Builder(), self._problem
        x, p, u = (builder.inputs(len(names)) for names in (problem.states, problem.ranges, problem.inputs))
        rows = [builder.row_of(rate * problem.dt) for rate in plant_steps.rates(builder, problem, x, u, p)]
        return Program(builder.atoms, builder.input_rows, rows, jumps=False)

    def _jacobians(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """Return lower and upper bounds on the scaled Jacobian, each as (boxes, states, states)."""
        ratios = self._scales / self._scales[:, None]
        if self._has_unknowns:
            low, high = reduced_jacobian(self._problem, lower[0], upper[0])[:, None] * ratios
        else:
            low, high = (side * ratios for side in self._change.jacobians(lower, upper, len(ratios)))
        return low - PAD * np.abs(low), high + PAD * np.abs(high)

    def _is_unique_everywhere(self, problem: ControlProblem) -> bool:
        """Compare the Jacobian's logarithmic norm with the coercivity of the method.

        Two solutions that differ by Δ have A⁻¹Δ = h·Δf. In a weighted inner product with Δ, the left side is
        at least the coercivity times |Δ|², and the right side at most the norm times |Δ|².
        """
        states, inputs = problem.scales.states, problem.scales.inputs
        least, _, greatest = np.array(list(problem.ranges.values())).reshape(-1, 3).T
        reach, input_reach = _ANYWHERE * states.scale, _ANYWHERE * inputs.unit
        lower = np.concatenate([states.center - reach, least, np.maximum(inputs.lower, -input_reach)])
        upper = np.concatenate([states.center + reach, greatest, np.minimum(inputs.upper, input_reach)])
        (low,), (high,) = self._jacobians(lower[None], upper[None])
        if not np.isfinite(high).all():
            return False
        # States that only feed others are solved for first, so just the loops among states count.
        loop = connected_components((low != 0) | (high != 0), connection="strong")[1]
        majorant = np.maximum(high, -low) * (loop[:, None] == loop)
        np.fill_diagonal(majorant, high.diagonal())
        # Any positive weights serve. These, b / c, are the best for Radau IIA.
        weights = np.diag(np.abs(self._butcher[-1] / self._butcher.sum(axis=1)))
        weighted = weights @ np.linalg.inv(self._butcher)
        coercivity = eigh((weighted + weighted.T) / 2, weights, eigvals_only=True)[0]
        # Some scaling of the states brings the norm below the coercivity if this is an M-matrix. That is
        # shown by a positive vector that it maps to a positive one.
        gap = (coercivity - _NORM_MARGIN) * np.eye(len(loop)) - majorant
        vector = inverses(gap[None])[0].sum(axis=1)
        return bool(((vector > 0) & (gap @ vector > len(loop) * PAD * np.abs(gap) @ vector)).all())

    def _confines_newton(self, budget: Budget, x: Zonotopes, held: Zonotopes, stages: Zonotopes) -> Bools:
        """Look for a *miss* m such that a full Newton step from anywhere in a region lands within Y* ± m.

        The region is the box about x and Y* ± m, so shortened steps stay in it too. Let |I − C·G′| ≤ E
        there, for some matrix C. From a distance d, a step's error e has |e| ≤ E·|e| + 2·E·d. So
        E·m + 2·E·d < m is enough. It also makes every G′ in the region regular, so that it holds only one
        solution.
        """
        count, n = len(self._butcher), len(self._scales)
        first = Zonotopes.joined(*[x] * count)
        move = first.mapped(-np.eye(count * n)).plus(stages)
        distance = np.maximum(-move.lower, move.upper) / np.tile(self._scales, count)
        # A run holds one value of each input and signal, so each slice of their ranges may have its own C.
        owners, lower, upper = np.arange(len(distance)), held.lower, held.upper
        is_confined = np.ones(len(distance), bool)
        while len(owners):
            ranges = (side[owners] for side in (first.lower, first.upper, stages.lower, stages.upper))
            failed = ~self._has_miss(budget, *ranges, lower, upper, distance[owners])
            owners, lower, upper = owners[failed], lower[failed], upper[failed]
            effects = (upper - lower) * self._effects_of_held
            is_confined[owners[~effects.any(axis=1)]] = False
            is_confined[np.bincount(owners, minlength=len(is_confined)) > _SLICES_PER_STATE * n] = False
            going = is_confined[owners]
            is_cut = np.arange(lower.shape[1]) == effects[going].argmax(axis=1)[:, None]
            lower, upper, middle = lower[going], upper[going], (lower + upper)[going] / 2
            lower, upper = (
                np.vstack([lower, np.where(is_cut, middle, lower)]),
                np.vstack([np.where(is_cut, middle, upper), upper]),
            )
            owners = np.tile(owners[going], 2)
        return is_confined

    def _has_miss(self, budget: Budget, *ranges: Floats) -> Bools:
        """The ranges are those of x, of the stages and of what is held. The last is the distance d."""
        x_lower, x_upper, lower, upper, held_lower, held_upper, distance = ranges
        scales, identity = np.tile(self._scales, len(self._butcher)), np.eye(distance.shape[1])
        miss = _FIRST_MISS + _FIRST_MISS_SHARE * distance
        confined, trying = np.zeros(len(miss), bool), np.arange(len(miss))
        for _ in range(_PASSES):
            budget.spend(_WORK_PER_PASS + len(trying) * (_WORK_PER_SLICE + _WORK_PER_ENTRY * identity.size))
            reach = miss * scales * (1 + PAD) + PAD * np.maximum(-lower, upper)
            region = np.minimum(x_lower, lower - reach), np.maximum(x_upper, upper + reach)
            spread = self._spread(*(side[trying] for side in (*region, held_lower, held_upper)))
            pushed = 2 * np.matvec(spread, np.maximum(distance, miss)[trying])
            needed = np.matvec(inverses(identity - spread), pushed + _FIRST_MISS)
            # A miss below the one that was assumed has a smaller region, for which the same E holds.
            trial = np.minimum(miss[trying], needed * (1 + _NORM_MARGIN))
            image = (np.matvec(spread, trial) + pushed) * (1 + len(identity) * PAD)
            confined[trying] = ((image < trial) & (trial > 0)).all(axis=1)
            miss[trying] = _INFLATION * needed
            # Where E is too large, no positive miss solves that system.
            trying = trying[~confined[trying] & (needed > 0).all(axis=1)]
            if not len(trying):
                break
        return confined

    @cached_property
    def _effects_of_held(self) -> Floats:
        """How much a unit of each signal and input widens the Jacobian, about the usual values."""
        problem, n = self._problem, len(self._scales)
        least, nominal, greatest = np.array(list(problem.ranges.values())).reshape(-1, 3).T
        inputs, box = problem.scales.inputs, problem.start_box
        point = np.concatenate([box.nominal[:n], nominal, inputs.physical(inputs.middle)])
        widths = _PROBE_SHARE * np.append(greatest - least, inputs.unit)
        nudges = np.vstack([0 * point, np.eye(len(point))[n:] * widths[:, None]])
        low, high = self._jacobians(point - nudges, point + nudges)
        growth = np.nan_to_num((high - low).sum(axis=(1, 2)), nan=1.0)
        return np.asarray(np.maximum(growth[1:] - 2 * growth[0], 0) / np.where(widths > 0, widths, 1.0))

    def _spread(self, lower: Floats, upper: Floats, held_lower: Floats, held_upper: Floats) -> Floats:
        """Return E for each box of stages, with C the inverse of the middle of G′."""
        count, n = len(self._butcher), len(self._scales)
        # Each stage is evaluated as a box of its own.
        sides = (
            np.hstack([side.reshape(-1, n), np.repeat(others, count, axis=0)])
            for side, others in ((lower, held_lower), (upper, held_upper))
        )
        is_block = block_diag(*[np.ones((n, n))] * count)
        low, high = (
            np.tile(side.reshape(-1, count * n, n), count) * is_block for side in self._jacobians(*sides)
        )
        mixing, identity = np.kron(self._butcher, np.eye(n)), np.eye(count * n)
        middle = (low + high) / 2
        slopes = identity - mixing @ middle
        inverse = inverses(slopes)
        rounding = count * n * PAD * np.abs(inverse) @ (identity + np.abs(mixing) @ np.maximum(-low, high))
        spread = np.abs(identity - inverse @ slopes) + np.abs(inverse @ mixing) @ ((high - low) / 2)
        return np.asarray(spread + rounding)
