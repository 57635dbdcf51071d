"""One step of a plant under a controller, on enclosures."""

from functools import partial

import numpy as np
import pyomo.environ as pyo

from ...solvers.arrays import Floats
from ..model.integrators import integrator_named
from ..model.plant import plant_of
from ..model.problem import ControlProblem
from ..model.user_functions import objects
from ..policy.controller import Controller
from ..policy.forward import LIMITER_CURVE, Algebra, forward
from .affine import PAD, Affine
from .program import EnclosureProgram
from .relaxations import clipped, enclose
from .uniqueness import Uniqueness

_ALGEBRA = Algebra(
    activate=lambda activation, sums: enclose(activation.curve, sums),
    limiter=partial(enclose, LIMITER_CURVE),
    concatenate=Affine.concatenate,
    keep=lambda sums: sums,
)
# Krawczyk's test begins with a tube this narrow, relative to the states, and widens it until it holds.
_FIRST_WIDTH = 1e-9
_INFLATION = 2.0  # the next tube's width, as a multiple of the last one's image
_NEWTON_PASSES = 7  # after which the step counts as undefined, and its box is split


class ClosedLoop:
    """`now` holds the states, any previous inputs and the signals."""

    def __init__(self, problem: ControlProblem, controller: Controller) -> None:
        self._problem, self._controller, box = problem, controller, problem.start_box
        integrator = integrator_named(problem.integrator)
        self._implicit, self._n_stages = integrator.implicit, len(integrator.implicit_matrix)
        sizes = [box.n_states, len(problem.ports.previous), len(problem.ranges), len(problem.inputs)]
        model = pyo.ConcreteModel()
        model.variables = pyo.Var(range(sum(sizes) + self._n_stages * box.n_states))
        variables = objects(model.variables.values())
        x, previous, p, u, stages = np.split(variables, np.cumsum(sizes))
        length = problem.dt if integrator.continuous else 1.0
        values = integrator.equations(lambda at: problem.rates(at, u, p) * length, x, stages)
        # Implicit equations that jump may have no solution.
        self._dynamics = EnclosureProgram(
            stages - values if self._implicit else values, variables, not self._implicit
        )
        self._uniqueness = Uniqueness(problem) if self._implicit else None
        rows = problem.stage(x, u, previous, p).excesses + problem.end(x, u, p).excesses
        self._constraints = EnclosureProgram([excess for _, excess in rows], variables[: sum(sizes)])
        #: The entries that a step holds at once.
        self.size = self._dynamics.n_atoms + 2 * int(controller.packed.sizes.max())

    def step(self, now: Affine) -> tuple[Affine, Affine, Floats]:
        """The next `now`, the inputs, and upper bounds on the excesses as (boxes, limits)."""
        problem, box = self._problem, self._problem.start_box
        u = self._inputs(now)
        both = Affine.concatenate([now, u.with_symbols(range(len(u)))])
        x = self._implicit_step(both) if self._implicit else self._dynamics(both)
        others = self._constraints(Affine.concatenate([x, both[len(x) :]])).upper
        previous = both[len(now) :][: box.signals.start - len(x)]
        following = Affine.concatenate([x, previous, now[box.signals]]).with_symbols(range(len(x)))
        excesses = problem.limits.excesses(x.lower.T, x.upper.T, others.T)
        # The last column shows whether the step is defined, even if nothing is limited.
        undefined = np.isnan(x.upper).any(axis=0) | np.isnan(u.upper).any(axis=0)
        return following, u, np.column_stack([excesses, np.where(undefined, np.nan, -np.inf)])

    def _inputs(self, now: Affine) -> Affine:
        controller_signals = self._controller.ports
        observed = (
            now[: len(controller_signals.observed)] - controller_signals.observed.center
        ) / controller_signals.observed.scale
        layers, activations, bypass = self._controller.network
        scaled = forward(layers, activations, controller_signals, observed, _ALGEBRA, bypass)
        return clipped(
            scaled * controller_signals.inputs.scale + controller_signals.inputs.center,
            controller_signals.inputs.lower,
            controller_signals.inputs.upper,
        )

    def _implicit_step(self, both: Affine) -> Affine:
        """Enclose the end of the step. It is NaN unless a simulation can reach no other solution."""
        assert self._uniqueness is not None
        box, stages = self._problem.start_box, self._stages(both)
        unique = self._uniqueness.holds(both[: box.n_states], both[box.signals.start :], stages)
        end = stages[-box.n_states :]
        return Affine.within(end.terms, np.where(unique, end.error, np.nan))

    def _stages(self, both: Affine) -> Affine:
        """By Krawczyk's test: if a Newton step maps a tube of stages into itself, the tube holds a solution.

        The tube follows the symbols linearly, about the stages that a simulation finds at the center.
        """
        problem, symbols = self._problem, both.terms.shape[1]
        n = self._n_stages * len(problem.states)
        now, u = np.split(both.center.T, [problem.start_box.signals.stop], axis=1)
        axis = np.zeros((n, *both.terms.shape[1:]))
        axis[:, 0] = plant_of(problem).stages(now, u).T
        least = _FIRST_WIDTH * (
            np.tile(problem.scales.states.scale, self._n_stages)[:, None] + np.abs(axis[:, 0])
        )
        width, identity = least, np.broadcast_to(np.eye(n), (len(now), n, n))
        for attempt in range(_NEWTON_PASSES):
            tube = Affine.within(axis, width).with_symbols(range(n))
            residual = self._dynamics(Affine.concatenate([both, tube]))
            jacobian = (residual.terms[:, symbols:] / width).transpose(2, 0, 1)
            usable = np.isfinite(np.linalg.slogdet(jacobian)[1])
            inverse = np.linalg.inv(np.where(usable[:, None, None], jacobian, identity))
            image = Affine.concatenate([tube, residual]).mapped_each(np.concatenate([identity, -inverse], 2))
            spread = (image.error + np.abs(image.terms[:, symbols:]).sum(axis=1)) * (1 + n * PAD)
            moved = np.abs(image.terms[:, :symbols] - axis).sum(axis=1) * (1 + symbols * PAD)
            inside = (spread + moved < width).all(axis=0)
            if (inside | ~np.isfinite(spread).all(axis=0)).all():
                break
            # The first pass only finds the axis.
            wider = least + _INFLATION * (spread + moved * (attempt > 1))
            axis, width = np.where(inside, axis, image.terms[:, :symbols]), np.where(inside, width, wider)
        return Affine.within(image.terms[:, :symbols], np.where(inside, spread, np.nan))
