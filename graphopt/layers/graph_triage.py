"""Judges each entry of a batch of graphs by itself, and groups those that must be solved again.

A solve takes the batch for one program, in which the errors of an entry with small numbers are lost.
"""

import numpy as np

from ..compile.blocks.compiled import CompiledGraph
from ..compile.blocks.lane_point import LanePoint
from ..graph.results.solution import Solution
from ..solvers import Status
from ..solvers.arrays import Bools, Floats, Ints, groups
from ..solvers.check.conditioning import COMFORTABLE, Conditioning
from ..solvers.check.optimality import Judgement, tolerance_for
from ..solvers.interface import SOLVED
from ..solvers.nlp import excess

# A solve's accuracy and its test for a saddle do not cover costs and values below this share of the largest.
_DWARFED = 0.01
# The errors that a solver leaves are up to this multiple of its `tol`.
_MARGIN = 100.0
# An entry is suspected of making a batch infeasible if it has this share of the largest violation.
_SUSPECT_VIOLATION = 1e-3


@np.errstate(all="ignore")
def triage(solution: Solution, tol: float) -> tuple[Bools, list[Ints]]:
    """The entries whose answers stand, and the smaller batches in which to solve the others."""
    assert solution._compiled is not None
    compiled = solution._compiled()[0]
    source, point = compiled.sources[0], LanePoint(compiled.sources[0], solution._values[0])
    y = np.where(source.is_objective[:, None], 0.0, solution._multipliers.rows[0])
    units = _units(compiled)
    levels = _levels(point, units)
    judgement = Judgement(point, y, units * levels, tolerance_for(tol))
    errors = np.where(solution.status in SOLVED, judgement.errors().worst, np.inf)
    # An entry that is dwarfed by the others must show that it is as accurate as it would be alone.
    kept = solution._is_minimum & (errors * tolerance_for(tol) <= _MARGIN * tol)
    if kept.all():
        return kept, []
    costs = judgement.cost()
    costs /= costs.max(where=costs < np.inf, initial=0.0)
    kept |= (errors <= 1) & (np.minimum(costs, levels) >= _DWARFED)
    if (suspects := _suspects(point, solution) & ~kept).any():
        return kept, [np.flatnonzero(~suspects & ~kept), *np.flatnonzero(suspects)[:, None]]
    left = np.flatnonzero(~kept)
    magnitudes = np.nan_to_num(np.round(np.log([costs[left], levels[left]]) / np.log(COMFORTABLE)))
    alike = [left[part] for _, part in groups(np.unique(magnitudes, axis=1, return_inverse=True)[1].ravel())]
    if not kept.any() and len(alike) == 1:
        alike = np.array_split(left, 2)
    return kept, list(alike)


def _units(compiled: CompiledGraph) -> Floats | float:
    """Those that the variables were solved in."""
    conditioning = compiled.conditioning
    if isinstance(conditioning, Conditioning) and conditioning.units is not None:
        return compiled.values(conditioning.units.variables, change=True)[0]
    return 1.0


def _levels(point: LanePoint, units: Floats | float) -> Floats:
    """Each entry's largest value, as a share of the batch's. It is 1 for an entry that is zero."""
    largest = np.max(np.abs(point.x) / units, axis=0, initial=0.0, where=point.nlp.lower < point.nlp.upper)
    levels = largest / largest.max()
    return np.where(levels > 0, levels, 1.0)


def _suspects(point: LanePoint, solution: Solution) -> Bools:
    """The entries that seem to have made the solve fail."""
    nlp = point.nlp
    suspects = (nlp.lower > nlp.upper).any(axis=0) | ~np.isfinite(point.constraints).all(axis=0)
    if solution.status is Status.INFEASIBLE and solution.iterations:
        violations = np.abs(excess(point.constraints, nlp.row_lower, nlp.row_upper)).max(axis=0)
        suspects |= violations > _SUSPECT_VIOLATION * violations.max()
    return np.asarray(suspects)
