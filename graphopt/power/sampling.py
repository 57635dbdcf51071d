"""Random loads around a case's own."""

import numpy as np
from scipy.special import ndtr, ndtri

from ..errors import ModelError
from ..solvers.arrays import Floats
from .network import PowerNetwork

#: Loads tend to be high or low together.
_CORRELATION = 0.5
#: The spread is this many standard deviations, which would hold 90% of a normal variable's draws.
_DEVIATIONS = 1.645


def sample_loads(
    network: PowerNetwork, count: int, spread: float = 0.2, power_factor: float | None = None, seed: int = 0
) -> tuple[Floats, Floats]:
    """Draw loads around a case's own.

    Args:
        network: The network, such as a proxy's `network`.
        count: The number of samples.
        spread: Each load is scaled by a factor within this of 1. The factors are jointly normal within
            those limits, with a deviation of `spread` / 1.645 and a correlation of 0.5.
        power_factor: Power factors are uniform between this and 1. With none, Qd follows Pd, times a factor
            of its own within `spread` / 2 of 1.
        seed: The same seed gives the same loads.

    Returns:
        Pd and Qd in MW and MVAr, by (sample, bus).

    Raises:
        ModelError: If `spread` or `power_factor` is not above 0 and at most 1.
    """
    if not 0 < spread <= 1:
        raise ModelError(f"The spread must be above 0 and at most 1, not {spread:g}")
    if power_factor is not None and not 0 < power_factor <= 1:
        raise ModelError(f"The least power factor must be above 0 and at most 1, not {power_factor:g}")
    rng, (P, Q) = np.random.default_rng(seed), network.buses[["Pd", "Qd"]].to_numpy().T
    loaded, factors = (P != 0) | (Q != 0), np.ones((count, len(P)))
    factors[:, loaded] += spread / _DEVIATIONS * _truncated_normal(rng, count, loaded.sum())
    if power_factor is None:
        return P * factors, Q * factors * rng.uniform(1 - spread / 2, 1 + spread / 2, factors.shape)
    tangents = np.tan(np.arccos(rng.uniform(power_factor, 1, factors.shape)))
    return P * factors, factors * np.where(P > 0, P * tangents * np.sign(Q), Q)


def _truncated_normal(rng: np.random.Generator, count: int, size: int) -> Floats:
    """What rejection would give, which keeps next to no draws of hundreds of loads.

    Given the part that they have in common, the loads are independent.
    """

    def chances(common: Floats) -> Floats:
        return np.asarray(ndtr((np.array([[-_DEVIATIONS], [_DEVIATIONS]]) - shared * common) / own))

    shared, own, grid = np.sqrt(_CORRELATION), np.sqrt(1 - _CORRELATION), np.linspace(-5, 5, 20001)
    logs = size * np.log(np.diff(chances(grid), axis=0)[0]) - grid**2 / 2
    weights = np.exp(logs - logs.max())
    common = rng.choice(grid, count, p=weights / weights.sum())
    low, high = chances(common)[..., None]
    return np.asarray(shared * common[:, None] + own * ndtri(rng.uniform(low, high, (count, size))))
