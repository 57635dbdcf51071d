"""The least energy that any controller could use."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.optimize import linprog

from graphopt import SolveError

from .plant import AIR, RADIATORS
from .records import STEP_HOURS
from .simulation import Season


def least_energy(season: Season, discomfort: float, too_cold: float | None = None) -> float:
    """Solve one LP over the whole season, which knows the plant, its hidden temperatures and all the weather.

    It may be `discomfort` K·h outside the band, of which at most `too_cold` are below it.
    """
    transition, heating, forcing, conductance, _ = season.dynamics
    steps, first = len(season), np.full(3, season.first_temperature)
    same, previous = sp.eye(steps), sp.eye(steps, k=-1)
    indoor = sp.kron(same, np.eye(3)[[AIR]])

    # A step's variables are its final temperatures, its heat, and how far it is below and above the band.
    motion: Any = sp.hstack(
        [
            sp.eye(3 * steps) - sp.kron(previous, transition),
            -sp.kron(same, heating[:, None]),
            sp.csr_matrix((3 * steps, 2 * steps)),
        ]
    )
    pushes = forcing.copy()
    pushes[0] += transition @ first
    hours = sp.csr_matrix(np.full((1, steps), STEP_HOURS))
    allowed = [discomfort, discomfort if too_cold is None else too_cold]
    blocks: Any = [
        [conductance * sp.kron(previous, np.eye(3)[[RADIATORS]]), same, None, None],
        [-indoor, None, -same, None],
        [indoor, None, None, -same],
        [None, None, hours, hours],
        [None, None, hours, None],
    ]
    rows: Any = sp.bmat(blocks)
    hottest = np.full(steps, conductance * season.limits.supply[1])
    hottest[0] -= conductance * first[RADIATORS]
    lp = linprog(
        np.repeat([0, STEP_HOURS, 0], [3 * steps, steps, 2 * steps]),
        rows,
        np.concatenate([hottest, -season.lower, season.upper, allowed]),
        motion,
        pushes.ravel(),
        bounds=[(None, None)] * (3 * steps) + [(0, season.full_power)] * steps + [(0, None)] * (2 * steps),
        method="highs-ipm",  # the simplex method can break down on a long season
    )
    if lp.fun is None or not lp.success:
        raise SolveError(f"No least energy was found for a discomfort of {discomfort:g} K·h: {lp.message}")
    return float(lp.fun)
