"""The barrier iteration. Both the NLP and its restoration problem are solved by this loop."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..arrays import Floats
from ..kkt.interface import KKTSystem
from .barrier import Barrier
from .errors import Errors, multiplier_scale
from .line_search import Accepted, FilterSearch
from .newton import NewtonSystem, Step
from .problem import Problem, Trial

_MULTIPLIER_DRIFT = 1e10
_ROUGH = 1e-2


@dataclass(frozen=True, eq=False)
class Iterate:
    trial: Trial
    y: Floats
    z: Floats


class BarrierLoop:
    def __init__(self, problem: Problem, kkt: KKTSystem, iterate: Iterate, barrier: Barrier) -> None:
        self.problem = problem
        self.barrier = barrier
        self.newton = NewtonSystem(problem, kkt)
        self.search = FilterSearch(problem, iterate.trial.infeasibility)
        self.step_length = 1.0
        self._filter_mu = barrier.mu
        self.move_to(iterate)

    @property
    def mu(self) -> float:
        return self.barrier.mu

    def move_to(self, iterate: Iterate) -> None:
        self.iterate = iterate
        self.errors, self._gradient, self._descent = self._measure(iterate)

    def _measure(self, iterate: Iterate) -> tuple[Errors, Floats, Floats]:
        """Also the objective's gradient, and minus the Lagrangian's without the bounds."""
        problem, bounds, comm = self.problem, self.problem.bounds, self.problem.nlp.comm
        point = iterate.trial.point
        gradient = problem.gradient(point)
        descent = -gradient - problem.jacobian_transpose(point, iterate.y)
        products = iterate.trial.gaps * iterate.z
        sum_z = bounds.total(iterate.z)
        errors = Errors(
            comm.norm(descent + bounds.forces(iterate.z)),
            comm.norm(iterate.trial.residual),
            comm.max(products.max(initial=0.0)),
            -comm.max(-products.min(initial=np.inf)),
            bounds.mean(products),
            multiplier_scale(problem.row_norm(iterate.y) + sum_z, self.newton.n_rows + bounds.count),
            multiplier_scale(sum_z, bounds.count),
        )
        return errors, gradient, descent

    def advance(self, damping: Floats | float = 0.0) -> bool:
        """Take one step, with `damping` added to the Hessian's diagonal. False if none is acceptable."""
        problem, bounds, barrier, newton = self.problem, self.problem.bounds, self.barrier, self.newton
        current, rc = self.iterate.trial, -self.iterate.trial.residual
        barrier.review(self.errors, convex=newton.shift == 0)
        newton.load(
            current.point, self.iterate.y, bounds.spread(self.iterate.z / current.gaps) + damping, self.mu
        )
        predictor = None
        if barrier.free:
            newton.kkt.allowance = _ROUGH * self.errors.overall()
            if (predictor := newton.step(self._descent, rc, refine=False)) and self._correct(predictor):
                return True
            barrier.hold(self.errors)

        forces = self._barrier_forces(self.mu)
        rw = self._descent + forces
        self._allow_errors()
        if not (step := (predictor and newton.again(rw, rc)) or newton.step(rw, rc)):
            return False
        accepted = self._search(step, forces, lambda residual: newton.again(rw, -residual))
        if accepted is not None:
            self._take(accepted, self.mu)
            # A step that changes nothing means that this barrier problem is solved as well as it can be.
            if not problem.nlp.comm.any(bool((accepted.trial.w != current.w).any())):
                barrier.lower()
            return True

        # Rounding can defeat the filter near a solution, where the KKT error still shows progress.
        mu = self.mu
        length = bounds.longest_step(current.gaps, bounds.change(step[0]), mu)
        trial = problem.evaluate(current.w + length * step[0])
        if not np.isfinite(trial.barrier(mu) + trial.infeasibility) or not trial.point.has_derivatives():
            return False
        candidate = self._after(Accepted(trial, step, length), mu)
        if not self._measure(candidate)[0].overall(mu) <= 0.99 * self.errors.overall(mu):
            return False
        self.step_length = length
        self.move_to(candidate)
        return True

    def _barrier_forces(self, targets: Floats | float) -> Floats:
        bounds = self.problem.bounds
        return bounds.forces(bounds.barrier_slopes(self.iterate.trial.gaps, self.mu, targets))

    def _allow_errors(self) -> None:
        """Errors in the step that are small beside the barrier do not slow the iteration."""
        import os

        self.newton.kkt.allowance = min(
            float(os.environ.get("A1", 0.1)) * self.mu,
            float(os.environ.get("A2", 1e-3)) * self.errors.overall(self.mu),
        )

    def _correct(self, predictor: Step) -> bool:
        """Take Mehrotra's step, if it is acceptable at its full length."""
        if self.newton.shift:
            return False
        current, change = self.iterate.trial, self.problem.bounds.change(predictor[0])
        targets = self.barrier.targets(current.gaps, self.iterate.z, change, self.errors.mean_product)
        self._allow_errors()
        step = self.newton.again(self._descent + self._barrier_forces(targets), -current.residual)
        if accepted := step and self._search(step, self._barrier_forces(self.mu), None):
            self._take(accepted, targets)
        return bool(accepted)

    def _search(
        self, step: Step, forces: Floats, correct: Callable[[Floats], Step | None] | None
    ) -> Accepted | None:
        if self._filter_mu != self.mu:
            self.search.reset()
            self._filter_mu = self.mu
        slope = self.problem.dot(self._gradient - forces, step[0])
        return self.search.search(self.iterate.trial, step, slope, self.mu, correct)

    def _take(self, accepted: Accepted, targets: Floats | float) -> None:
        self.step_length = accepted.length
        self.move_to(self._after(accepted, targets))

    def _after(self, accepted: Accepted, targets: Floats | float) -> Iterate:
        bounds, mu, z = self.problem.bounds, self.mu, self.iterate.z
        dw, dy = accepted.step
        dz = (targets - z * bounds.change(dw)) / self.iterate.trial.gaps - z
        z = z + bounds.longest_step(z, dz, mu) * dz
        central = mu / accepted.trial.gaps
        z = np.minimum(np.maximum(z, central / _MULTIPLIER_DRIFT), central * _MULTIPLIER_DRIFT)
        return Iterate(accepted.trial, self.iterate.y + accepted.length * dy, z)
