"""The barrier iteration. Both the NLP and its restoration problem are solved by this loop."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..arrays import Floats
from ..kkt.interface import KKTSystem
from .line_search import Accepted, FilterSearch
from .newton import NewtonSystem
from .problem import Problem, Trial

_MULTIPLIER_SCALE, _LARGEST_ALLOWANCE, _MULTIPLIER_DRIFT = 100.0, 100.0, 1e10
_BARRIER_TOLERANCE, _BARRIER_FACTOR, _BARRIER_POWER = 10.0, 0.2, 1.5


class Errors(NamedTuple):
    """The infinity norms of the optimality conditions, with the factors that scale two of them."""

    dual: float
    primal: float
    largest_product: float
    smallest_product: float
    dual_scale: float
    product_scale: float

    def overall(self, mu: float = 0.0) -> float:
        complementarity = max(self.largest_product - mu, mu - self.smallest_product, 0.0)
        return max(self.dual / self.dual_scale, self.primal, complementarity / self.product_scale)


@dataclass(frozen=True, eq=False)
class Iterate:
    trial: Trial
    y: Floats
    z: Floats


def _allowance(total: float, count: float) -> float:
    """Large multipliers excuse larger errors, up to a point: dependent constraints inflate them freely."""
    return min(max(1.0, total / max(1.0, count) / _MULTIPLIER_SCALE), _LARGEST_ALLOWANCE)


class BarrierLoop:
    def __init__(
        self, problem: Problem, kkt: KKTSystem, iterate: Iterate, mu: float, smallest_mu: float
    ) -> None:
        self.problem = problem
        self.mu = mu
        self.smallest_mu = smallest_mu
        self.newton = NewtonSystem(problem, kkt)
        self.search = FilterSearch(problem, iterate.trial.infeasibility)
        self.step_length = 1.0
        self.move_to(iterate)

    def move_to(self, iterate: Iterate) -> None:
        self.iterate = iterate
        self.errors, self._row_forces = self._measure(iterate)

    def _measure(self, iterate: Iterate) -> tuple[Errors, Floats]:
        problem, bounds, comm = self.problem, self.problem.bounds, self.problem.nlp.comm
        point = iterate.trial.point
        row_forces = problem.jacobian_transpose(point, iterate.y)
        products = bounds.gaps(iterate.trial.w) * iterate.z
        sum_z = problem.total(iterate.z, bounds.owned)
        sum_y = problem.total(np.abs(iterate.y), problem.nlp.owned_constraints)
        errors = Errors(
            comm.norm(problem.gradient(point) + row_forces - bounds.spread(bounds.signs * iterate.z)),
            comm.norm(iterate.trial.residual),
            comm.norm(products),
            -comm.max(-products.min(initial=np.inf)),
            _allowance(sum_y + sum_z, self.newton.n_rows + bounds.count),
            _allowance(sum_z, bounds.count),
        )
        return errors, row_forces

    def advance(self, damping: Floats | float = 0.0) -> bool:
        """Take one step, with `damping` added to the Hessian's diagonal. False if none is acceptable."""
        while self.mu > self.smallest_mu and self.errors.overall(self.mu) <= _BARRIER_TOLERANCE * self.mu:
            self._lower_barrier()
        problem, bounds, mu = self.problem, self.problem.bounds, self.mu
        current, y, z = self.iterate.trial, self.iterate.y, self.iterate.z
        gaps = bounds.gaps(current.w)
        gradient = problem.gradient(current.point) + bounds.barrier_gradient(gaps, mu)
        rw = -gradient - self._row_forces
        sigma = bounds.spread(z / gaps) + damping
        step = self.newton.step(current.point, y, sigma, mu, self.errors.overall(mu), rw, -current.residual)
        if step is None:
            return False
        slope = problem.total(gradient * step[0], problem.owned)
        accepted = self.search.search(
            current, step, slope, mu, lambda residual: self.newton.solve(rw, -residual)
        )
        if accepted is not None:
            self.step_length = accepted.length
            self.move_to(self._after(accepted, gaps))
            # A step that changes nothing means that this barrier problem is solved as well as it can be.
            if not problem.nlp.comm.any(bool((accepted.trial.w != current.w).any())):
                self._lower_barrier()
            return True

        # Rounding can defeat the filter near a solution, where the KKT error still shows progress.
        length = bounds.longest_step(gaps, bounds.change(step[0]), mu)
        trial = problem.evaluate(current.w + length * step[0])
        if (
            not np.isfinite(bounds.barrier(trial, mu) + trial.infeasibility)
            or not trial.point.has_derivatives()
        ):
            return False
        candidate = self._after(Accepted(trial, step, length), gaps)
        if not self._measure(candidate)[0].overall(mu) <= 0.99 * self.errors.overall(mu):
            return False
        self.step_length = length
        self.move_to(candidate)
        return True

    def _lower_barrier(self) -> None:
        self.mu = max(self.smallest_mu, min(_BARRIER_FACTOR * self.mu, self.mu**_BARRIER_POWER))
        self.search.reset()

    def _after(self, accepted: Accepted, gaps: Floats) -> Iterate:
        bounds, mu, z = self.problem.bounds, self.mu, self.iterate.z
        dw, dy = accepted.step
        dz = (mu - z * bounds.change(dw)) / gaps - z
        z = z + bounds.longest_step(z, dz, mu) * dz
        central = mu / bounds.gaps(accepted.trial.w)
        z = np.clip(z, central / _MULTIPLIER_DRIFT, central * _MULTIPLIER_DRIFT)
        return Iterate(accepted.trial, self.iterate.y + accepted.length * dy, z)
