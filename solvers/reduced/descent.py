"""Levenberg-Marquardt steps on the border, which end in a warm start for an interior-point method.

Far from a solution, Newton steps on all the variables leave the blocks' equalities so badly that they
diverge or crawl. Here every iterate is a simulation. Steps use Gauss-Newton curvature while that makes
good progress and exact curvature after, and the limits' multipliers are updated after every step.
"""

import os

import numpy as np

from ..arrays import Floats
from ..interface import Result
from ..monitor import Monitor
from ..nlp import BlockNLP, Point
from ..start import WarmStart, push_inside
from .limits import Limits
from .model import StepModel
from .space import Linearisation, ReducedSpace

P = dict(k0=0.3, k1=3.0, grow=1.3, margin=1e-3, watch=0.05, soc=2, switch=1e-5, lam0=1e-3, most=1000, log=0, gn=150, done=1e-10, shrink=1e-7, last=1e-7, up=3, down=3, window=10)
P.update(eval(f"dict({os.environ.get('TUNE', '')})"))


def reduced_start(nlp: BlockNLP, x: Floats, monitor: Monitor) -> WarmStart | Result | None:
    """A start near a solution; a result if the monitor ends the solve; None if the method does not apply."""
    space = ReducedSpace.find(nlp, x)
    if space is None:
        return None
    point = space.simulate(x, push_inside(x, nlp.lower, nlp.upper, 1e-4)[: space.size])
    if not _is_finite(point):
        return None
    descent = _Descent(space, point)
    budget = min(P["most"], 0.8 * monitor.iterations_left)
    while (status := monitor.report("reduced", descent.point)) is None:
        if descent.steps >= budget or not descent.advance():
            return descent.warm_start()
        monitor.iterations += 1
    return Result(status, descent.point.x, descent.warm_start().multipliers, monitor.iterations)


def _is_finite(point: Point) -> bool:
    return point.has_values() and bool(np.isfinite(point.nlp.comm.norm(point.x)))


class _Descent:
    def __init__(self, space: ReducedSpace, point: Point) -> None:
        nlp = self._nlp = space.nlp
        self._space, self.point = space, point
        self._limits = Limits(space, point)
        self._no_rows = np.zeros(len(nlp.row_lower))
        border = slice(space.size)
        self._metric = 1 / np.maximum(np.abs(point.x[border]), np.minimum(1.0, (nlp.upper - nlp.lower)[border])) ** 2
        self._n_blocks = nlp.comm.sum(sum(batch.lanes for batch in nlp.batches if batch.model.n_variables))
        self.steps = 0
        self._damping = 0.0
        self._stiffness, self._margin = P["k0"], P["margin"]
        self._exact = False
        self._history = []

    def _objective_scale(self) -> float:
        """How much the objective changes as the variables move across their scales."""
        nlp, x = self._nlp, self.point.x
        scales = self._limits.spread(self._limits.scales)[0]
        scales = np.where(scales > 0, scales, np.abs(x))
        return nlp.comm.sum(float(np.abs(self.point.gradient) @ (scales * nlp.owned_variables))) or 1.0

    def advance(self) -> bool:
        limits, comm, point = self._limits, self._nlp.comm, self.point
        ramping = self._stiffness < P["k1"]
        if ramping:
            self._scale = self._objective_scale()
        limits.tune(self._stiffness * self._scale / self._n_blocks, self._margin)
        values = limits.values(point)
        linearisation = Linearisation(self._space, point)
        watched = limits.near(values, P["watch"])
        multipliers = self._multipliers(linearisation) if self._exact else None
        model = StepModel(comm, *linearisation.matrices(multipliers, limits.indices[watched]), limits, watched)
        gradient = linearisation.pull(point.gradient, self._no_rows)
        if not np.isfinite(gradient).all():
            return False
        if not self._damping:
            self._damping = P["lam0"] * float(np.mean(model.stiffness() / self._metric)) + 1e-10 * self._scale
        merit = point.objective + limits.penalty(values)

        def attempt(step: Floats, guess: Floats) -> tuple[float, Point]:
            trial = self._space.simulate(guess, point.x[: len(step)] + step)
            return (merit - trial.objective - limits.penalty(limits.values(trial)) if _is_finite(trial) else -np.inf), trial

        n = len(point.x)
        tries = 0
        for _ in range(40):
            damping = self._damping * self._metric
            found = model.minimise(gradient, values, damping, np.zeros(len(gradient)))
            if found is None:
                self._damping *= P["up"]
                continue
            step, predicted = found
            if not predicted > 1e-15 * self._scale:
                if 0 <= abs(predicted) <= 1e-13 * self._scale:
                    trial, gain = point, 0.0
                    break
                self._damping *= P["up"]
                continue
            gain, trial = attempt(step, point.x)
            tries += 1
            for _ in range(P["soc"]):
                if not -np.inf < gain < 0.75 * predicted:
                    break
                # Move the model's origin by what the linearisation missed, and solve it again.
                linear = linearisation.push(step)
                origin = Point(self._nlp, trial.x - linear[:n])
                bent = model.minimise(
                    linearisation.pull(origin.gradient, self._no_rows),
                    limits.values(trial) - linear[limits.indices],
                    damping,
                    step,
                )
                if bent is None:
                    break
                new_gain, new_trial = attempt(bent[0], trial.x)
                tries += 1
                if not new_gain > gain:
                    break
                step, gain, trial = bent[0], new_gain, new_trial
            if gain > 1e-3 * predicted:
                self._damping *= max(1 / P["down"], 1 - (2 * min(1, gain / predicted) - 1) ** 3)
                break
            self._damping *= P["up"]
        else:
            return False
        self.point = trial
        self.steps += 1
        values = limits.values(trial)
        violation = limits.violation(values)
        if P["log"] and self.steps % P["log"] == 0:
            print(f"{self.steps} f={trial.objective:.6f} v={violation:.1e} m={self._margin:.0e} k={self._stiffness:.1f} lam={self._damping:.1e} pred={predicted / self._scale:.1e} ex={self._exact} w={len(watched)} act={(limits.multipliers != 0).sum()} tries={tries} sc={self._scale:.3g}")
        if ramping:
            self._stiffness *= P["grow"]
            return True
        limits.multipliers = limits.forces(values)
        self._history.append((predicted / self._scale, violation))
        recent = np.array(self._history[-P["window"] :])
        if not self._exact and (self.steps > P["gn"] or (len(recent) == P["window"] and recent[:, 0].max() < P["switch"]) or predicted < P["shrink"] * self._scale):
            self._exact = True
        if self._exact and predicted < P["shrink"] * self._scale and violation < self._margin:
            if self._margin > P["last"]:
                self._margin /= 10
            elif predicted < P["done"] * self._scale:
                return False
        if len(self._history) >= P["window"] and recent[:, 1].min() > self._margin and recent[-1, 1] > 0.3 * recent[0, 1]:
            self._stiffness *= 2
            self._history.clear()
        return self._stiffness < 1e8

    def _multipliers(self, linearisation: Linearisation) -> Floats:
        of_x, of_c = self._limits.spread(self._limits.multipliers)
        return linearisation.multipliers(self.point.gradient + of_x, of_c)

    def warm_start(self) -> WarmStart:
        limits = self._limits
        barrier = max(1e-9, 0.1 * self._margin * self._nlp.comm.norm(limits.multipliers * limits.scales))
        return WarmStart(
            self.point.x, self._multipliers(Linearisation(self._space, self.point)), -limits.spread(limits.multipliers)[0], barrier
        )
