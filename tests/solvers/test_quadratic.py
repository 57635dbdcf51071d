"""The dense active-set method by itself, with no other solver to fall back on."""

import numpy as np
import pytest

from graphopt.solvers.convex import codes
from graphopt.solvers.convex.quadratic import Quadratic
from graphopt.solvers.convex.repair import QuadraticSolution

BATCH, N = 200, 7


def solved(roots, linear):
    """Minimise ½(root · z)² + linear · z, with no constraints."""
    rows, sides = np.empty((1, 0, N)), np.empty((1, 0))
    problem = Quadratic(roots[:, :, None] * roots[:, None], linear, rows, sides, rows, sides, False, 0.0)
    found = QuadraticSolution(problem, BATCH, np.empty((BATCH, 0), int))
    found.check()
    return found


@pytest.fixture
def roots():
    """One entry of each is small, so that its variable gets a tiny shift."""
    return np.random.default_rng(0).normal(size=(BATCH, N)) * np.append(np.ones(N - 1), 0.01)


def test_an_optimum_that_is_a_whole_plane_is_found(roots):
    tilt = np.random.default_rng(1).normal(size=(BATCH, N))
    wanted = np.vecdot(roots, tilt)
    # Rounding leaves this slope not quite along the root.
    found = solved(roots, -np.matvec(roots[:, :, None] * roots[:, None], tilt))
    is_solved = found.codes == codes.SOLVED
    # Where the terms of the slope nearly cancel, its rounding is larger, and another solver takes over.
    assert is_solved.mean() > 0.97
    assert np.vecdot(roots, found.z)[is_solved] == pytest.approx(wanted[is_solved], abs=1e-9)


def test_a_slight_slope_along_that_plane_is_never_called_solved(roots):
    slope = 1e-7 * np.random.default_rng(1).normal(size=(BATCH, N))
    assert not (solved(roots, roots + slope).codes == codes.SOLVED).any()
