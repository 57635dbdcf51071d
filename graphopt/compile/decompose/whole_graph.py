"""The nodes as one block with nothing merged, so that the check sees how far Schwarz's parts disagree."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ...solvers import Result, Solver
from ...solvers.arrays import Floats, positions
from ...solvers.blocks import Batch
from ...solvers.check.conditioning import COMFORTABLE, Conditioning, conditioning_at, first_point
from ...solvers.check.optimality import Judgement
from ...solvers.check.repair import solve_checked
from ...solvers.comm import Communicator
from ...solvers.monitor import Monitor
from ...solvers.nlp import BlockNLP, Point, Units
from ...solvers.schwarz import SchwarzErrors
from ..expressions.shapes import OBJECTIVE
from ..reading.model_arrays import Cutout
from ..reading.read import Source


class WholeGraph:
    """The whole graph as one NLP, which every rank has.

    Its methods take vectors with all the source's variables and rows.
    """

    def __init__(self, source: Source) -> None:
        arrays, structure = source.arrays, source.arrays.structure
        self._sizes = structure.n_variables, structure.n_rows
        self._free = np.flatnonzero(arrays.lower < arrays.upper)
        self._rows = np.flatnonzero(~source.is_objective)
        places = np.where(source.is_objective, OBJECTIVE, positions(self._rows, structure.n_rows))
        columns = positions(self._free, structure.n_variables)
        part = Cutout(structure, self._free, columns, self._rows, places).of(arrays)
        row_lower, row_upper = part.row_lower[:, 0].copy(), part.row_upper[:, 0].copy()
        # Rows without a free variable have been checked already.
        row_lower[part.structure.constant_rows], row_upper[part.structure.constant_rows] = -np.inf, np.inf
        no_border = np.empty((0, 1), int)
        batch = Batch(
            part.structure.model,
            part.data,
            slice(0, len(self._free)),
            slice(0, len(self._rows)),
            no_border,
            no_border,
        )
        start, lower, upper = part.initial_values[:, 0], part.lower[:, 0], part.upper[:, 0]
        self._nlp = BlockNLP(Communicator(), [batch], 0, 0, start, lower, upper, row_lower, row_upper)

    @cached_property
    def _conditioning(self) -> Conditioning:
        return conditioning_at(first_point(self._nlp))

    @cached_property
    def units(self) -> Units:
        """The natural units of the model, or ones if its own units are near those."""
        variables, rows = map(np.ones, self._sizes)
        natural, cost = self._conditioning.units, self._conditioning.cost
        if natural is not None:
            variables[self._free], rows[self._rows] = natural.variables, natural.rows
        is_modest = natural is None and 1 / COMFORTABLE < cost < COMFORTABLE
        return Units(variables, rows, 1.0 if is_modest or not cost else cost)

    def measure(self, x: Floats, y: Floats, tolerance: float) -> SchwarzErrors:
        """Judge the values x and the multipliers y by the whole graph's optimality conditions."""
        point, conditioning = Point(self._nlp, x[self._free]), self._conditioning
        judgement = Judgement(point, y[self._rows], conditioning.sizes, tolerance, conditioning.cost)
        return SchwarzErrors(point.objective, point.violation, judgement.errors())

    def confirm(self, claim: Result, solver: Solver) -> Result:
        """Put an answer through the check, and let the solver repair it on the whole graph if it fails."""
        x, y = claim.x.copy(), claim.multipliers.copy()
        monitor = Monitor(self._nlp.comm, solver.max_iter, solver.time_limit)
        claim = replace(claim, x=x[self._free], multipliers=y[self._rows])
        result = solve_checked(solver, self._nlp, monitor, claim)
        x[self._free], y[self._rows] = result.x, result.multipliers
        return Result(result.status, x, y, detail=result.detail)
