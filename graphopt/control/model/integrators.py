"""The table of integrators. Training, simulation, NMPC and proofs all read it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from ...errors import ModelError

#: From a state to dt times its derivatives, or to the next state of a discrete model.
Change = Callable[[Any], Any]
#: The matrix A of a Runge-Kutta method's Butcher tableau.
ButcherMatrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Integrator:
    """One way to take a step. It works on Pyomo expressions, which every back end compiles."""

    #: What a verdict calls it.
    label: str
    #: From the change, the states and the step's unknowns to what those unknowns equal. The unknowns are any
    #: inner stages and then the next states. An explicit method does not read them.
    equations: Callable[[Change, Any, Any], Any]
    _: KW_ONLY
    #: The order of its global error. None for a model whose `dynamics` gives the next states themselves.
    order: int | None
    #: Of an implicit method, and empty for any other. The last stage must be the end of the step.
    implicit_matrix: ButcherMatrix = ()
    #: The integrator that checks it with shorter steps, if that is another one.
    finer: str | None = None
    #: About how much a simulated step costs, for budgets that count work.
    work: int = 1
    #: At how many points a step needs the algebraic variables, its end included.
    n_points: int = 2

    @property
    def continuous(self) -> bool:
        """Whether `dynamics` gives derivatives."""
        return self.order is not None

    @property
    def implicit(self) -> bool:
        return bool(self.implicit_matrix)

    @property
    def explicit(self) -> bool:
        """Whether it integrates by a formula, which a stiff plant can make unstable."""
        return self.continuous and not self.implicit

    @property
    def n_inner_stages(self) -> int:
        """How many vectors of states a step solves for, besides its end."""
        return len(self.implicit_matrix[:-1])


def _rk4(change: Change, x: Any, _: Any) -> Any:
    """Return the next states by the classical Runge-Kutta method."""
    k1 = change(x)
    k2 = change(x + 0.5 * k1)
    k3 = change(x + 0.5 * k2)
    return x + (k1 + 2 * (k2 + k3) + change(x + k3)) / 6


def _implicit_stages(matrix: ButcherMatrix, change: Change, x: Any, stages: Any) -> Any:
    """Return x + Σⱼ Aᵢⱼ change(stageⱼ) for each stage i, which is what that stage must equal."""
    changes = [change(stage) for stage in np.split(stages, len(matrix))]
    return np.concatenate([sum((a * k for a, k in zip(row, changes, strict=True)), x) for row in matrix])


def implicit_runge_kutta(label: str, matrix: ButcherMatrix, order: int) -> Integrator:
    """Return a stiffly accurate method, which is one whose last stage is the end of the step."""
    return Integrator(
        label,
        partial(_implicit_stages, matrix),
        order=order,
        implicit_matrix=matrix,
        work=8,  # Each step runs Newton's method.
        n_points=len(matrix),
    )


#: By the name that `ControlProblem` takes.
INTEGRATORS = {
    "euler": Integrator("explicit Euler", lambda change, x, _: x + change(x), order=1, finer="rk4"),
    "rk4": Integrator("RK4", _rk4, order=4, n_points=5),
    # Radau IIA with two stages.
    "radau": implicit_runge_kutta("Radau", ((5 / 12, -1 / 12), (3 / 4, 1 / 4)), order=3),
    "discrete": Integrator("discrete", lambda change, x, _: change(x), order=None),
}


def integrator_named(name: str) -> Integrator:
    """Return the table's entry, or raise a `ModelError` that lists the choices."""
    if not isinstance(name, str) or name not in INTEGRATORS:
        raise ModelError(f"integrator must be one of {tuple(INTEGRATORS)}, not {name!r}")
    return INTEGRATORS[name]
