"""Fitting the plant to logs, and measuring its errors."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np
from scipy.optimize import least_squares

from graphopt import ModelError
from graphopt.solvers import cached_njit

from .limits import Floats, Limits
from .plant import AIR, Dynamics, Plant, advance
from .records import DAY, Record

#: The first guess where the water passes 1 kW/K to the radiators. Every parameter scales with that.
TYPICAL = Plant(5, 1, 40, 1, 4, 10, 0.6, 0.2, 0.01, 0.005, 0.003, 0.003, 3, 0.5)
#: The steps in which the estimates of the unmeasured temperatures settle.
SETTLING = DAY
# A weak pull towards the first guess holds the parameters that the logs say nothing about.
PRIOR_WEIGHT = 0.2


def stretches_to_fit(logs: Record, limits: Limits) -> list[Record]:
    if not (stretches := logs.stretches()):
        raise ModelError(
            f"{logs.name} needs over two days of indoor and supply temperatures without a long gap"
        )
    if np.std(limits.action(np.concatenate([stretch["supply"] for stretch in stretches]))) < 0.01:
        raise ModelError(
            f"The supply temperature in {logs.name} hardly varies above {limits.supply[0]:g} °C, "
            "so its effect cannot be fitted"
        )
    return stretches


def fit_plant(logs: Record, limits: Limits) -> Plant:
    """Least squares on the indoor temperature and the heat, simulated for a day at a time.

    Without a heat meter the building's size is unknown, and the water is taken to pass about 1 kW/K.
    """
    stretches = stretches_to_fit(logs, limits)
    size = _size(logs, limits)
    guess = np.log(size * np.array(astuple(TYPICAL)))
    # An error of 1 K in the air weighs as much as the heat that 10 K of supply temperature gives.
    heat_weight = 1 / (10 * size)
    indoor = np.concatenate([stretch["indoor"][SETTLING + 1 :] for stretch in stretches])
    heat = np.concatenate([_metered(stretch)[SETTLING:-1] for stretch in stretches])

    def residuals(logarithms: Floats) -> Floats:
        plant = Plant(*np.exp(logarithms))
        runs = [
            _replay(plant.dynamics(stretch, limits.supply[0]), stretch["indoor"], stretch["supply"], DAY, 0)
            for stretch in stretches
        ]
        simulated_indoor, simulated_heat = np.concatenate([run[SETTLING:] for run in runs]).T
        return np.concatenate(
            [
                simulated_indoor - indoor,
                heat_weight * (simulated_heat - heat)[~np.isnan(heat)],
                PRIOR_WEIGHT * (logarithms - guess),
            ]
        )

    fit = least_squares(residuals, guess, bounds=(guess - 8, guess + 8), ftol=1e-6)
    return Plant(*np.exp(fit.x).tolist())


def plant_errors(plant: Plant, logs: Record, limits: Limits, leads: Sequence[int]) -> list[float]:
    """For each lead, the RMS error of the indoor temperature predicted that many steps ahead."""
    errors: dict[int, list[Floats]] = {lead: [] for lead in leads}
    for stretch in logs.stretches():
        dynamics, indoor, supply = (
            plant.dynamics(stretch, limits.supply[0]),
            stretch["indoor"],
            stretch["supply"],
        )
        for lead in leads:
            for first in range(SETTLING, SETTLING + lead):
                error = _replay(dynamics, indoor, supply, lead, first % lead)[:, 0] - indoor[1:]
                errors[lead].append(error[first + lead - 1 :: lead])
    return [float(np.sqrt(np.mean(np.concatenate(errors[lead]) ** 2))) for lead in leads]


def free_run_errors(plant: Plant, logs: Record, limits: Limits) -> tuple[float, float]:
    """With no correction from the logs: the indoor RMS error, and the relative error of the metered heat."""
    parts = []
    for stretch in logs.stretches():
        indoor, dynamics = stretch["indoor"], plant.dynamics(stretch, limits.supply[0])
        run = _replay(dynamics, indoor, stretch["supply"], len(stretch), SETTLING)
        parts.append(np.column_stack([run[:, 0] - indoor[1:], run[:, 1], _metered(stretch)[:-1]])[SETTLING:])
    error, heat, metered = np.concatenate(parts).T
    total = np.nansum(metered)
    return float(np.sqrt(np.mean(error**2))), heat[~np.isnan(metered)].sum() / total - 1 if total else np.nan


def _metered(logs: Record) -> Floats:
    return logs["heat"] if "heat" in logs else np.full(len(logs), np.nan)


def _size(logs: Record, limits: Limits) -> float:
    """A rough conductance from the water to the radiators."""
    if "heat" not in logs:
        return 1.0
    lift = np.maximum(logs["supply"] - np.maximum(logs["indoor"], limits.supply[0]), 0)
    both = ~np.isnan(lift + logs["heat"])
    if not logs["heat"][both].sum() > 0 < lift[both].sum():
        raise ModelError(f"{logs.name} shows no heat from water that is warmer than the room")
    return float(logs["heat"][both].sum() / lift[both].sum())


@cached_njit()
def _replay(dynamics: Dynamics, indoor: Floats, supply: Floats, period: int, phase: int) -> Floats:
    """Each step's final indoor temperature and its heat, under the logged supply.

    Once a period, the simulation restarts from a copy of the plant whose air follows the logs.
    """
    following = np.full(3, indoor[0])
    free = following.copy()
    run = np.empty((len(indoor) - 1, 2))
    for step in range(len(run)):
        following[AIR] = indoor[step]
        if step % period == phase:
            for store in range(3):
                free[store] = following[store]
        advance(dynamics, step, following, supply[step])
        run[step, 1] = advance(dynamics, step, free, supply[step])
        run[step, 0] = free[AIR]
    return run
