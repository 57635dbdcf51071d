"""Kinetic parameters of the reactions A → B → C and 2 A → D, from many isothermal batch experiments.

Each reaction has the rate constant k = exp(a − e (T₀/T − 1)). So a is the logarithm of the Arrhenius factor
referred to T₀, and e is the activation energy over R T₀. This form keeps the two from being nearly collinear.
Times are in hours, temperatures in K and concentrations in mol/l.

    python -m graphopt.models.estimation [EXPERIMENTS]
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import pyomo.environ as pyo
import typer
from numpy.typing import NDArray
from scipy.integrate import solve_ivp

from graphopt import ModelError, ModelGraph
from graphopt.solvers import rank

SPECIES, REACTIONS = range(4), range(3)
REFERENCE_TEMPERATURE, DURATION, NOISE = 350.0, 1.0, 0.01
STEPS_PER_SAMPLE = 3
PARAMETERS = ("a1", "a2", "a3", "e1", "e2", "e3")
TRUE_KINETICS = (0.7, -0.2, -0.9, 14.0, 19.0, 10.0)
KINETICS_GUESS = (0.0, 0.0, 0.0, 12.0, 12.0, 12.0)
KINETICS_BOUNDS = ((-5.0, 5.0),) * 3 + ((0.0, 50.0),) * 3
CONCENTRATION_GUESS = 0.3


class Experiments(NamedTuple):
    """These are the conditions and the measurements of the batch experiments."""

    temperature: NDArray[np.float64]  # by experiment
    charge: NDArray[np.float64]  # by experiment and species
    measured: NDArray[np.float64]  # by experiment, sample and species, evenly spaced over (0, DURATION]


def rate_constants(kinetics: Any, temperature: Any, exp: Any = pyo.exp) -> list[Any]:
    coldness = REFERENCE_TEMPERATURE / temperature - 1
    return [exp(kinetics[r] - kinetics[len(REACTIONS) + r] * coldness) for r in REACTIONS]


def production(k: Any, c: Any) -> list[Any]:
    """The rate of change of each species."""
    first, second, side = k[0] * c[0], k[1] * c[1], k[2] * c[0] ** 2
    return [-first - 2 * side, first - second, second, side]


def synthetic_experiments(count: int, seed: int = 0, samples: int = 10, noise: float = NOISE) -> Experiments:
    """Batches that follow `TRUE_KINETICS`, measured with Gaussian noise."""
    rng = np.random.default_rng(seed)
    temperature = rng.uniform(330, 370, count)
    charge = rng.uniform([0.5, 0, 0, 0], [2, 0.5, 0, 0], (count, len(SPECIES)))
    k = rate_constants(TRUE_KINETICS, temperature, np.exp)
    exact = solve_ivp(
        lambda _, c: np.ravel(production(k, c.reshape(-1, count))),
        (0, DURATION),
        charge.T.ravel(),
        t_eval=np.linspace(0, DURATION, samples + 1)[1:],
        rtol=1e-9,
        atol=1e-11,
    ).y.reshape(-1, count, samples)
    measured = exact.transpose(1, 2, 0)
    return Experiments(temperature, charge, measured + rng.normal(0, noise, measured.shape))


def add_batch(m: Any, kinetics: Any, temperature: Any, charge: Any, measured: Any, samples: int) -> None:
    """Write one experiment into a block, by the trapezoid rule. The data may be numbers or parameters."""
    steps = range(1, samples * STEPS_PER_SAMPLE + 1)
    half_step = DURATION / len(steps) / 2
    m.k = pyo.Expression(REACTIONS, initialize=dict(enumerate(rate_constants(kinetics, temperature))))
    m.concentration = pyo.Var(steps, SPECIES, initialize=CONCENTRATION_GUESS)
    c: list[Sequence[Any]] = [[charge[i] for i in SPECIES]]
    c += [[m.concentration[t, i] for i in SPECIES] for t in steps]
    slope = [production(m.k, now) for now in c]
    m.balance = pyo.Constraint(
        steps,
        SPECIES,
        rule=lambda _, t, i: c[t][i] - c[t - 1][i] == half_step * (slope[t - 1][i] + slope[t][i]),
    )
    errors = (c[(n + 1) * STEPS_PER_SAMPLE][i] - measured[n, i] for n in range(samples) for i in SPECIES)
    m.misfit = pyo.Expression(expr=sum(error**2 for error in errors) / NOISE**2)


def batch(samples: int) -> Any:
    """One scenario: an experiment and its χ²."""
    m = pyo.ConcreteModel()
    m.temperature = pyo.Param(mutable=True, initialize=REFERENCE_TEMPERATURE)
    m.charge = pyo.Param(SPECIES, mutable=True, initialize=0)
    m.measured = pyo.Param(range(samples), SPECIES, mutable=True, initialize=0)
    m.kinetics = pyo.Var(range(len(PARAMETERS)), initialize=dict(enumerate(KINETICS_GUESS)))
    add_batch(m, m.kinetics, m.temperature, m.charge, m.measured, samples)
    m.objective = pyo.Objective(expr=m.misfit)
    return m


def graph(experiments: int = 100, seed: int = 0, *, data: Experiments | None = None) -> ModelGraph:
    """The node "fit" and the scenarios "batch", on synthetic experiments unless `data` is given.

    The objective is the mean χ² of an experiment.
    """
    if data is None:
        data = synthetic_experiments(experiments, seed)
    shapes = [np.shape(part) for part in data]
    count, samples = (*shapes[2], 0, 0)[:2]
    if shapes != [(count,), (count, len(SPECIES)), (count, samples, len(SPECIES))]:
        raise ModelError(f"The experiments need the shapes (n,), (n, 4) and (n, samples, 4), not {shapes}")
    model = ModelGraph()
    fit = model.add_node("fit")
    fit.kinetics = pyo.Var(
        range(len(PARAMETERS)),
        initialize=dict(enumerate(KINETICS_GUESS)),
        bounds=dict(enumerate(KINETICS_BOUNDS)),
    )
    weights = np.ones(count) / count
    model.add_scenarios(
        "batch", batch(samples), data._asdict(), {"kinetics": fit.kinetics}, weights, copy=False
    )
    return model


def main(experiments: Annotated[int, typer.Argument(min=1)] = 100) -> None:
    model = graph(experiments)
    solution = model.solve()
    if rank() == 0:
        print(f"mean χ² {solution.objective:.2f} over {experiments} synthetic experiments")
        estimates = model.nodes["fit"].kinetics.values()
        for name, estimate, true in zip(PARAMETERS, estimates, TRUE_KINETICS, strict=True):
            print(f"{name}: {solution.value(estimate):.3f} (true {true})")


if __name__ == "__main__":
    typer.run(main)
