"""The current iterate, the Newton step from it, and the trial points along that step."""

import numpy as np

from ..jit.structs import Struct, Vector
from ..jit.vectors import assign, each, fill
from .bounds import Move
from .linear_system import LinearSystem
from .newton import NewtonSystem
from .problem import BarrierProblem, Iterate


class Steps(Struct):
    """A step goes through `load`, `aim`, a solve, `complete`, some trials, `finish_trial` and `take`."""

    problem: BarrierProblem
    newton: NewtonSystem
    now: Iterate
    move: Move
    #: The μ that the step is for, and its aim for each slack × multiplier.
    mu: float
    targets: Vector
    #: Whether the step is to leave y as it is.
    keeps_multipliers: bool
    #: The last point that was tried, how far along its move that lies, and whether the move was a correction.
    trial: Iterate
    trial_length: float
    is_corrected: bool
    #: The largest slack × multiplier in the Newton system.
    loaded_product: float
    _correction: Move
    #: The constraints' residual that the trial's move was to remove.
    _missed: Vector

    def __init__(self, problem: BarrierProblem, system: LinearSystem) -> None:
        self.problem, self.newton = problem, NewtonSystem(problem, system)
        self.now, self.trial = Iterate(problem), Iterate(problem)
        sizes = len(self.now.w), len(self.now.y), len(self.now.z)
        self.move, self._correction = Move(*sizes), Move(*sizes)
        self.targets, self._missed = np.empty(sizes[2]), np.empty(sizes[1])

    def load(self, mu: float, damping: float) -> None:
        """A `damping` keeps steps short beside the variables, without changing the problem's solutions."""
        now, sigma = self.now, self.newton.sigma
        self.loaded_product = now.errors.largest_product
        fill(sigma.w, 0.0)
        if damping:
            for i in each(now.x):
                sigma.x[i] = damping / np.maximum(1.0, now.x[i] * now.x[i])
        self.problem.bounds.add_curvature(sigma.w, now.slacks, now.z)
        self.newton.load(now.point, now.y, mu)

    def aim_at_centre(self, mu: float) -> None:
        """Aim at the solution of the barrier problem for this μ."""
        weights = self.problem.bounds.weights
        for k in each(weights):
            self.targets[k] = mu * weights[k]
        self.aim(mu)

    def aim(self, mu: float) -> None:
        """Set the Newton system's right side for the `targets`."""
        now, newton = self.now, self.newton
        self.mu, self.keeps_multipliers = mu, False
        assign(newton.rw.w, now.descent.w)
        self.problem.bounds.add_barrier_descent(newton.rw.w, now.slacks, mu, self.targets)
        for j in each(newton.rc):
            newton.rc[j] = -now.residual[j]

    def complete(self, move: Move) -> None:
        """Make the Newton system's solution a move."""
        assign(move.dw, self.newton.dw.w)
        assign(move.dy, self.newton.dy)
        if self.keeps_multipliers:
            fill(move.dy, 0.0)
        self.problem.bounds.complete(move, self.now.slacks, self.now.z, self.mu, self.targets)

    def relative_step(self) -> float:
        """The move's largest change of a variable, relative to its size."""
        w, dw, relative = self.now.w, self.move.dw, self.problem.scratch.w
        for i in each(w):
            relative[i] = dw[i] / (1 + np.abs(w[i]))
        return self.problem.functions.ranks.norm(relative)

    def try_step(self, length: float) -> None:
        self.is_corrected = False
        self._try(self.move, length)

    def tries_correction(self) -> bool:
        """Try the end of a step that allows for what the last trial missed. False if there is none."""
        length, missed = self.trial_length, self._missed
        if not self.is_corrected:
            assign(missed, self.now.residual)
        for j in each(missed):
            missed[j] = length * missed[j] + self.trial.residual[j]
            self.newton.rc[j] = -missed[j]
        if not self.newton.solves_again():
            return False
        self.is_corrected = True
        self.complete(self._correction)
        self._try(self._correction, self._correction.longest)
        return True

    def _try(self, move: Move, length: float) -> None:
        w, trial = self.now.w, self.trial
        for i in each(w):
            trial.w[i] = w[i] + length * move.dw[i]
        if move.overshoots:
            self.problem.bounds.hold_back(trial.w, move, length, self.now.slacks)
        self.trial_length = length
        self.problem.evaluate(trial)

    def trial_is_defined(self) -> bool:
        """Whether the functions and their derivatives have values there."""
        trial = self.trial
        has_values = np.isfinite(trial.barrier(self.mu) + trial.infeasibility)
        return bool(has_values and self.problem.functions.differentiate(trial.point))

    def finish_trial(self) -> None:
        """Give the trial its multipliers and its errors."""
        now, trial, length = self.now, self.trial, self.trial_length
        move = self._correction if self.is_corrected else self.move
        for j in each(now.y):
            trial.y[j] = now.y[j] + length * move.dy[j]
        self.problem.bounds.find_multipliers(move, now.z, trial.slacks, self.mu, trial.z)
        self.problem.measure(trial)

    def take(self) -> None:
        """Make the trial the current iterate."""
        self.now, self.trial = self.trial, self.now
        self.problem.functions.forget(self.trial.point)
