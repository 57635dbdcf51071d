"""The unknowns of a plant's algebraic equations, as numbers and as scaled variables of an NLP."""

from typing import Any

import numpy as np
import pyomo.environ as pyo

from ...compile.reading.contents import Contents
from ...compile.reading.nodes import NodeReader
from ...errors import ModelError
from ...solvers.arrays import Bools, Floats
from ...solvers.reduced.simulation import Simulation
from .algebraic import AlgebraicSystem
from .user_functions import objects

# The equations are first solved at so many points, each from guesses of every size.
_POINTS = 32
_SIZES = 10.0 ** np.arange(-12, 13)
# An unknown that hardly varies is scaled by this share of its size.
_LEAST_SPREAD = 1e-3
# An equation is scaled by its slope, over this share of each unknown's scale.
_NUDGE = 1e-4


class Roots:
    """Finds the usual values of the unknowns, from which Newton's method starts, and their scales."""

    def __init__(
        self, system: AlgebraicSystem, lower: Floats, upper: Floats, n_states: int, n_inputs: int
    ) -> None:
        """`lower` and `upper` give the usual range of the states, the inputs and the signals."""
        self._system, n = system, len(system.unknowns)
        m = pyo.ConcreteModel()
        m.z, m.given = pyo.Var(range(n)), pyo.Var(range(len(lower)))
        x, u, p = np.split(objects(m.given.values()), [n_states, n_states + n_inputs])
        residuals = system.residuals(np.append(x, objects(m.z.values())), u, p)
        m.rows = pyo.Objective(range(n), rule=lambda _, row: residuals[row])
        self._model = NodeReader([Contents(m)]).read().source.arrays.settled().bordered(n, n)
        simulation = Simulation.find(self._model, np.ones(n, bool))
        if simulation is None:
            raise ModelError(
                "equations has a loop of more than 400 variables, or does not determine them all"
            )
        self._simulation = simulation
        points: Floats = np.random.default_rng(0).uniform(lower, upper, (_POINTS, len(lower))).T
        roots, points = self._search(points)
        middle = np.median(roots, axis=1)[:, None]
        spread = np.maximum(np.abs(roots - middle).max(axis=1), _LEAST_SPREAD * np.abs(roots).max(axis=1))
        #: An unknown is `center + scale * scaled`. The center is the most typical solution that was found.
        self.scale: Floats = np.where(spread > 0, spread, 1.0)
        usual = np.abs((roots - middle) / self.scale[:, None]).sum(axis=0).argmin()
        self.center: Floats = roots[:, usual]
        #: Other guesses, for where the center leads to no solution within the bounds. Each is a row.
        self.spare_guesses: Floats = np.array([roots.min(axis=1), roots.max(axis=1)])
        # Column i nudges unknown i, and the last column nudges none.
        nudged = self.center[:, None] + _NUDGE * self.scale[:, None] * np.eye(n, n + 1)
        values = self._model.values(np.vstack([nudged, np.repeat(points[:, [usual]], n + 1, 1)]))[:n]
        #: The slope of each residual in each unknown, at the center.
        self.jacobian: Floats = (values[:, :n] - values[:, n:]) / (_NUDGE * self.scale)
        self._row_scales = np.abs(self.jacobian) @ self.scale

    def solve(self, given: Floats, guesses: Floats | None = None) -> Floats:
        """Return the unknowns for each column of states, inputs and signals. They are NaN on failure."""
        n, lanes = len(self._system.unknowns), given.shape[1]
        columns = np.vstack(
            [np.repeat(self.center[:, None], lanes, 1) if guesses is None else guesses, given]
        )
        with np.errstate(all="ignore"):
            self._simulation.run(columns, np.zeros((n, lanes)), self._simulation.pivots(columns))
        return columns[:n]

    def within_bounds(self, z: Floats) -> Bools:
        """For unknowns along the last axis, return whether they all are."""
        return np.asarray(((z >= self._system.lower) & (z <= self._system.upper)).all(axis=-1))

    def add_to(self, variables: Any, constraints: Any, x: Any, u: Any, p: Any) -> Any:
        """Return x with new unknowns at its end. Their scaled variables and equations join these lists."""
        z = objects(variables.add() for _ in self.center)
        sides = (np.array([self._system.lower, self._system.upper]) - self.center) / self.scale
        for variable, bounds in zip(z, sides.T.tolist(), strict=True):
            variable.bounds, variable.value = bounds, 0.0
        x = np.append(x, self.center + self.scale * z)
        for residual in self._system.residuals(x, u, p) / self._row_scales:
            constraints.add(residual == 0)
        return x

    def _search(self, points: Floats) -> tuple[Floats, Floats]:
        """Return a solution within the bounds for as many points as possible, and those points."""
        lower, upper = self._system.lower, self._system.upper
        base = np.clip(0.0, lower, upper)
        # Near sizes are tried first, and then far ones, and then mixed ones.
        sizes = _SIZES[np.argsort(np.abs(np.log(_SIZES)), kind="stable")]
        steps = np.outer(sizes, [1, -1]).reshape(-1, 1) * np.ones(len(base))
        steps = np.vstack([steps, np.random.default_rng(0).permuted(steps, axis=0)])
        # A step that would leave the bounds is taken the other way.
        guesses = np.where((base + steps > lower) & (base + steps < upper), base + steps, base - steps)
        guesses = np.clip(guesses, lower, upper)
        found = self.solve(np.repeat(points, len(guesses), 1), np.tile(guesses.T, _POINTS))
        found = found.T.reshape(_POINTS, len(guesses), -1)
        good = self.within_bounds(found)
        if not good.any():
            raise ModelError(
                f"equations has no solution for {', '.join(self._system.unknowns)} within the bounds in "
                f"`algebraic`, or a singular one, at each of {_POINTS} starts that were tried"
            )
        solved = good.any(axis=1)
        return found[solved, good[solved].argmax(axis=1)].T, points[:, solved]
