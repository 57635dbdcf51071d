"""Solves a batch of dense QPs, and repairs the answers that fail the independent check."""

from typing import NamedTuple

import numpy as np

from ..arrays import Floats, Ints
from ..check.optimality import ROUNDING
from ..nlp import Units
from . import batches
from .codes import INFEASIBLE, SOLVED, UNSOLVED
from .judging import faults, natural_units
from .quadratic import Optimum, Quadratic


class _Rescaled(NamedTuple):
    """Some entries of a batch were solved again in other units."""

    entries: Ints
    units: Units
    problem: Quadratic
    found: Optimum


class QuadraticSolution:
    """The active-set method's answers to a batch, and their adjoints.

    `hints` are as for `quadratic.solve`.
    """

    def __init__(self, problem: Quadratic, batch: int, hints: Ints) -> None:
        self._problem, self._first = problem, batches.solve(problem, batch, hints)
        self._rescaled: list[_Rescaled] = []
        #: These are the members of `Optimum`.
        self.codes, self.z, self.y, self.working = self._first

    def check(self) -> None:
        """Check the answers and repair what it can. An entry is then `SOLVED` only if it has passed."""
        if (self.codes == INFEASIBLE).any():
            self._allow_for_rounding()
        self.codes[list(faults(self._problem, self.z, self.y, self.codes == SOLVED))] = UNSOLVED
        if not len(left := np.flatnonzero(self.codes == UNSOLVED)):
            return
        self.codes = self.codes.copy()
        # The entries of a batch mostly share their units, so the first one's are tried on all.
        self._solve_in_natural_units(left)
        for entry in np.flatnonzero(self.codes == UNSOLVED):
            if entry != left[0]:
                self._solve_in_natural_units(np.array([entry]))

    def _allow_for_rounding(self) -> None:
        """Solve the entries that seem infeasible again, in two ways.

        Rows that only looked dependent may still meet, so the first way takes the data as exact. Rounding may
        also have closed a set that is thin, so the second widens each inequality by its rounding.
        """
        for is_widened in False, True:
            entries = np.flatnonzero(self.codes == INFEASIBLE)
            problem = self._problem.take(entries)
            if is_widened:
                terms = np.matvec(np.abs(problem.G), np.abs(self.z[entries]))
                problem = problem._replace(h=problem.h + max(problem.blur, ROUNDING / 2) * terms)
            elif problem.blur:
                problem = problem._replace(blur=0.0)
            else:
                continue
            found = batches.solve(problem, len(entries), np.empty((len(entries), 0), int))
            changed = found.codes != INFEASIBLE
            for whole, part in zip(self._first, found, strict=True):
                whole[entries[changed]] = part[changed]

    def _solve_in_natural_units(self, entries: Ints) -> None:
        """Solve these entries again in the units that suit the first, and keep the answers that pass."""
        given = self._problem.take(entries)
        units = natural_units(self._problem.take(entries[:1]))
        variables, rows, cost = units
        of_A, of_G = np.split(rows, [given.b.shape[1]])
        problem = given._replace(
            Q=given.Q * np.outer(variables, variables) / cost,
            q=given.q * variables / cost,
            G=given.G * variables / of_G[:, None],
            h=given.h / of_G,
            A=given.A * variables / of_A[:, None],
            b=given.b / of_A,
        )
        found = batches.solve(problem, len(entries), np.empty((len(entries), 0), int))
        z, y = found.z * variables, found.y * cost / rows
        found.codes[list(faults(given, z, y, found.codes == SOLVED))] = UNSOLVED
        solved = found.codes == SOLVED
        self.codes[entries[solved]] = SOLVED
        self.z[entries[solved]], self.y[entries[solved]] = z[solved], y[solved]
        self._rescaled.append(_Rescaled(entries, units, problem, found))

    def adjoint(self, of_z: Floats, of_y: Floats) -> tuple[Floats, Floats]:
        """Return `quadratic.adjoint`, with each entry in the units that it was solved in."""
        dz, dy = batches.adjoint(self._problem, self._first, of_z, of_y)
        for entries, (variables, rows, cost), problem, found in self._rescaled:
            by_z, by_y = batches.adjoint(
                problem, found, of_z[entries] * variables / cost, of_y[entries] / rows
            )
            dz[entries] += by_z * variables
            dy[entries] += by_y * cost / rows
        return dz, dy
