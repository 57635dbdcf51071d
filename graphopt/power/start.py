"""A point to start from. At a flat start, transformers on stiff lines can carry absurd powers."""

import networkx as nx
import numpy as np
from scipy.sparse import coo_array, diags_array
from scipy.sparse.linalg import spsolve

from ..solvers.arrays import Floats
from .network import PowerNetwork

#: An admittance that ties each magnitude to its usual level. Stiff branches outweigh it.
_PULL = 10.0
#: One that holds a reference's angle against any branch.
_PINNED = 1e12


def _unwound_shifts(network: PowerNetwork) -> Floats:
    """Return the branches' shifts in degrees, moved by whole turns so that they agree around each loop.

    A shift of 330° is one of −30°, but a linear model does not know that.
    """
    shifts = network.branches["shift"].to_numpy()
    if np.abs(shifts).sum() <= 180:
        return shifts
    is_limited = np.isfinite(network.angle_limits).all(axis=0)
    middles = np.degrees(np.where(is_limited, network.angle_limits, 0).mean(axis=0))
    shifts = shifts + 360 * np.round((middles - shifts) / 360)
    # A branch whose angle is limited cannot take a further turn, so those make the tree where they can.
    graph: nx.MultiGraph[int] = nx.MultiGraph()
    for number, (here, there) in enumerate(network.ends.T.tolist()):
        graph.add_edge(here, there, number, weight=2 - int(is_limited[number]))
    tree, angles = nx.minimum_spanning_tree(graph), np.zeros(len(network.buses))
    for known, new in nx.dfs_edges(tree):
        number = int(next(iter(tree[known][new])))
        angles[new] = angles[known] + (shifts[number] if network.ends[0, number] == new else -shifts[number])
    return np.asarray(shifts + 360 * np.round((np.subtract(*angles[network.ends]) - shifts) / 360))


def calm_voltages(network: PowerNetwork) -> tuple[Floats, Floats]:
    """Return the magnitudes and angles at which the branches carry the least, in a linear model."""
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
        np.radians(_unwound_shifts(network)),
        _PINNED * network.is_reference,
        np.radians(buses["Va"].to_numpy()),
    )
    return np.clip(np.exp(levels), least, most), angles


def middle_outputs(network: PowerNetwork) -> Floats:
    """Return the middle of each output's range, or the point nearest to zero of one that has no end."""
    least, most = network.output_limits
    is_finite = np.isfinite(network.output_limits).all(axis=0)
    middles = np.where(is_finite, network.output_limits, 0.0).mean(axis=0)
    return np.asarray(np.minimum(np.maximum(middles, least), most))
