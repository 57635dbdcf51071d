"""A tail's certificate, checked in exact arithmetic by code that shares nothing with the prover.

The check reads the recorded step, the slopes and the certificate's numbers. It works out the linear system,
its impulse responses and every remainder again, with fractions.
"""

from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pyomo.environ as pyo
import pytest

from graphopt.compile.expressions.functions import TANH_CURVE
from graphopt.control import Controller, ControlProblem
from graphopt.control.policy.forward import Layer
from graphopt.control.verification.budget import Budget
from graphopt.control.verification.closed_loop import ClosedLoop
from graphopt.control.verification.enclosure import kernel
from graphopt.control.verification.enclosure.curves import CURVES
from graphopt.control.verification.settling import Settling

exact = np.vectorize(Fraction, otypes=[object])
#: Far more than the error of the decimal arithmetic below.
MARGIN = Fraction(1, 10**40)
STEPS = 32


def tanh(x):
    with localcontext(prec=60):
        growth = (2 * Decimal(x.numerator) / x.denominator).exp()
        return Fraction((growth - 1) / (growth + 1))


def tanh_gap(slope, low, high):
    """The range of tanh(z) − slope·z. It is extreme at the ends, or where tanh² = 1 − slope."""
    with localcontext(prec=60):
        root = (1 - Decimal(slope.numerator) / slope.denominator).sqrt()
        turn = Fraction(((1 + root) / (1 - root)).ln() / 2)
    gaps = [tanh(z) - slope * z for z in (low, high, turn, -turn) if low <= z <= high]
    return min(gaps) - MARGIN, max(gaps) + MARGIN


@pytest.fixture(scope="module")
def cell():
    problem = ControlProblem(
        {"a": (-1, 1), "b": (-1, 1)},
        {"u": None},
        lambda x, u, p: {
            "a": 0.5 * x.a + 0.4 * x.b + 0.3 * x.a * x.b + 0.05,
            "b": 0.6 * x.b - 0.3 * pyo.tanh(x.a + 0.2) + 0.2 * u.u + p.w,
        },
        lambda x, u, p: x.a**2,
        noise={"w": (-0.02, 0.01)},
        horizon=5,
        integrator="discrete",
    )
    layers = [Layer([[0.8, -0.5], [0.3, 0.9]], [0.3, -0.2]), Layer([[-0.6, -0.7]], [0.1])]
    (cell,) = Settling.find(ClosedLoop(problem, Controller(problem.ports, layers)), Budget()).cells
    assert cell.ending.converges
    return cell


class Check:
    def __init__(self, tangent):
        program, self.slopes = tangent.whole.program, exact(tangent.slopes)
        code, self.program, self.values = program.code, program, exact(tangent.values)
        self.weights, self.offsets = exact(program.weights.toarray()), exact(code.offsets)
        #: How each row depends on the inputs and the remainders, and the remainders at the reference point.
        rows, self.remainders = exact(np.eye(program.n_rows)), self.values.copy()
        for row, forms in self.atoms():
            line = self.slopes[forms] @ self.weights[forms]
            rows[row] += line @ rows
            self.remainders[row] -= line @ self.values
        following, self.n = rows[program.outputs[:2]], 2
        observed = np.vstack([self.weights @ rows, following])
        self.reference = np.append(self.weights @ self.values, self.values[program.outputs[:2]])
        self.a, self.c, self.direct = following[:, :2], observed[:, :2], observed.copy()
        self.direct[:, :2] = 0
        # The equilibrium's own error acts as a constant disturbance, in the states' columns.
        self.drift = self.values[program.outputs[:2]] - self.values[:2]
        response = np.hstack([exact(np.eye(2)), following[:, 2:]])
        self.positive, self.negative, sizes = np.maximum(self.direct, 0), np.minimum(self.direct, 0), 0
        #: The sums so far, at each step.
        self.partial = []
        for _ in range(STEPS):
            self.partial.append((self.positive, self.negative))
            seen, sizes, response = self.c @ response, sizes + np.abs(response), self.a @ response
            self.positive, self.negative = (
                self.positive + np.maximum(seen, 0),
                self.negative + np.minimum(seen, 0),
            )
        # All later steps add a geometric series.
        norm = np.abs(response[:, :2]).sum(axis=1).max()
        assert norm < 1e-4
        rest = np.outer(np.abs(self.c).sum(axis=1), sizes.sum(axis=0)) * norm / (1 - norm)
        # Rounding outward to a grid keeps the fractions short.
        self.positive = -((-self.positive - rest) // MARGIN) * MARGIN
        self.negative = (self.negative - rest) // MARGIN * MARGIN

    def atoms(self):
        starts = self.program.code.first_forms
        return (
            (self.program.n_inputs + atom, slice(*starts[atom : atom + 2])) for atom in range(len(starts) - 1)
        )

    def ranges(self, below, above, free, step=None):
        """Of the forms' terms, and then of the next states, at one step after the entry or at any."""
        positive, negative = (self.positive, self.negative) if step is None else self.partial[step]
        below, above = (
            np.append(side(self.drift, 0), rest[2:])
            for side, rest in [(np.minimum, below), (np.maximum, above)]
        )
        low = self.reference - free + positive @ below + negative @ above
        return low, self.reference + free + positive @ above + negative @ below

    def holds(self, below, above, free):
        """Return whether the remainders that these ranges lead to lie within them again."""
        low, high = self.ranges(below, above, free)
        for (row, forms), kind in zip(self.atoms(), self.program.code.kinds, strict=True):
            k, offsets = self.slopes[forms], self.offsets[forms]
            sides = list(zip(low[forms] + offsets, high[forms] + offsets, strict=True))
            if kind == kernel.LINEAR:
                gaps = [0]
            elif kind == kernel.PRODUCT:
                gaps = [x * y - k[0] * x - k[1] * y for x in sides[0] for y in sides[1]]
            else:
                assert CURVES[kind] is TANH_CURVE
                gaps = tanh_gap(k[0], *sides[0])
            if not all(below[row] <= gap + k @ offsets - self.remainders[row] <= above[row] for gap in gaps):
                return False
        return below[2] <= -0.015 and above[2] >= 0.015 and (low[-2:] >= -1).all() and (high[-2:] <= 1).all()

    def gain_matrix(self, below, above):
        """From the differences between two runs' remainders to bounds on the next ones."""
        low, high = (side[: len(self.offsets)] + self.offsets for side in self.ranges(below, above, 0))
        matrix, spread = exact(np.zeros((self.program.n_rows,) * 2)), self.positive - self.negative
        for (row, forms), kind in zip(self.atoms(), self.program.code.kinds, strict=True):
            sides = list(zip(low[forms], high[forms], strict=True))
            if kind == kernel.LINEAR:
                continue
            slopes = sides[::-1]
            if kind != kernel.PRODUCT:
                slopes = [
                    [1 - tanh(z) ** 2 for z in (*sides[0], min(max(Fraction(0), sides[0][0]), sides[0][1]))]
                ]
            bends = [
                max(abs(slope - k) for slope in ends) + MARGIN
                for ends, k in zip(slopes, self.slopes[forms], strict=True)
            ]
            matrix[row] = np.array(bends) @ spread[forms]
        return matrix


@pytest.fixture(scope="module")
def check(cell):
    return Check(cell.tail.tangent)


def test_the_certificate_holds_in_exact_arithmetic_and_a_false_one_does_not(cell, check):
    goal = exact(cell.certificate.goal)
    (below,), (above,) = map(exact, cell.certificate.causes)
    free = goal[: len(check.reference)]
    assert check.holds(below, above, free)
    assert not check.holds(below * Fraction(9, 10), above * Fraction(9, 10), free)
    assert not check.holds(below, above, free * Fraction(3, 2))

    matrix = check.gain_matrix(below, above)
    vector = exact(np.linalg.solve(np.eye(len(matrix)) - matrix.astype(float), np.ones(len(matrix))))
    assert (vector > 0).all() and (matrix @ vector < vector).all()


def test_a_set_that_has_entered_the_tail_keeps_within_the_certified_ranges(cell, check):
    loop = cell.tail.tangent.whole.loop
    (below,), (above,) = map(exact, cell.certificate.causes)
    rng, rest = np.random.default_rng(0), cell.tail.tangent.point
    centers, widths = rest + rng.normal(size=(40, 3)) * 0.1, rng.uniform(0, 0.1, (40, 3))
    sets = loop.start(centers - widths, centers + widths, [0, 1])
    entered = Settling(loop, [cell]).reached_by(sets, Budget())
    assert 0 < entered.sum() < 40
    for lower, upper, has_entered in zip(exact(sets.lower), exact(sets.upper), entered, strict=True):
        y = np.array([[a, b] for a in (lower[0], upper[0]) for b in (lower[1], upper[1])]).T
        y = y - exact(rest[:2, None])
        # The responses to the causes take time to build up. With the free one, they stay in their ranges.
        low, high = check.ranges(below, above, exact(cell.certificate.goal[: len(check.reference)]))
        for step in range(8 * has_entered):
            free, y = check.c @ y, check.a @ y
            least, greatest = check.ranges(below, above, 0, step)
            assert (low <= least + free.min(axis=1)).all() and (greatest + free.max(axis=1) <= high).all()
