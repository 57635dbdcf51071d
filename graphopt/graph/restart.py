"""The multipliers of a graph's last solution, for a solve that starts from its values."""

import numpy as np

from ..compile.compiled import CompiledGraph
from ..solvers.arrays import Floats


class Restart:
    """It outlasts the compiled graph, so that a new link or a removed one keeps the other duals."""

    def __init__(
        self, compiled: CompiledGraph, values: list[Floats], multipliers: list[Floats], sign: float
    ) -> None:
        self._values, self._multipliers, self._sign = values, multipliers, sign
        self._groups = [(group.owner, group.scenarios.tobytes()) for group in compiled.groups]
        self._rows = compiled.nodes.source.rows

    def multipliers(self, compiled: CompiledGraph, sign: float) -> Floats | None:
        """None if a free variable has been added or given another value since. New rows get zero."""
        groups = [(group.owner, group.scenarios.tobytes()) for group in compiled.groups]
        same = (groups, sign) == (self._groups, self._sign) and all(
            table.start.shape == values.shape
            and ((table.start == values) | (table.lower >= table.upper)).all()
            for table, values in zip((source.table for source in compiled.sources), self._values, strict=True)
        )
        # A function may have built other rows this time.
        same = same and all(
            group.source.table.row_lower.shape == old.shape
            for group, old in zip(compiled.groups, self._multipliers, strict=False)
        )
        if compiled.comm.any(not same):
            return None
        of_nodes, rows = self._multipliers[-1], compiled.nodes.source.rows
        if rows is not self._rows:
            old = dict(zip(map(id, self._rows), of_nodes[:, 0].tolist(), strict=True))
            of_nodes = np.array([old.get(id(row), 0.0) for row in rows])[:, None]
        return compiled.solver_multipliers([*self._multipliers[:-1], of_nodes])
