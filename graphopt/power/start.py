"""Voltages to start from. At a flat start, transformers on stiff lines can carry absurd powers."""

import numpy as np
from scipy.sparse import coo_array, diags_array
from scipy.sparse.linalg import spsolve

from ..solvers.arrays import Floats
from .network import PowerNetwork

#: Admittances that tie a magnitude to its usual level, and a reference's angle to its value.
_PULL, _PINNED = 10.0, 1e12


def calm_voltages(network: PowerNetwork) -> tuple[Floats, Floats]:
    """The magnitudes and angles at which the branches carry the least, in a linear model."""
    buses, count, (_, _, other_g, other_b) = network.buses, len(network.branches), network.admittances
    incidence = coo_array(
        (np.repeat([1.0, -1.0], count), (np.tile(np.arange(count), 2), network.ends.ravel())),
        (count, len(buses)),
    )
    weights, tap = np.hypot(other_g[0], other_b[0]), network.branches["tap"].to_numpy()

    def fitted(differences: Floats, pulls: Floats, targets: Floats) -> Floats:
        matrix = incidence.T @ diags_array(weights) @ incidence + diags_array(pulls)
        side = incidence.T @ (weights * differences) + pulls * targets
        return np.array(spsolve(matrix.tocsc(), side), float, ndmin=1)

    least, most = buses["Vmin"].to_numpy(), buses["Vmax"].to_numpy()
    margin = np.clip((most - least) / 4, 0.0, 0.05)
    levels = fitted(
        np.log(np.abs(np.where(tap == 0, 1, tap))),
        np.full(len(buses), _PULL),
        np.log(np.clip(1.0, least + margin, most - margin)),
    )
    angles = fitted(
        np.radians(network.branches["shift"].to_numpy()),
        _PINNED * network.is_reference,
        np.radians(buses["Va"].to_numpy()),
    )
    return np.clip(np.exp(levels), least, most), angles
