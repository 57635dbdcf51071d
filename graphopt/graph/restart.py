"""The multipliers of a graph's last solution, for a solve that starts from its values."""

import numpy as np

from ..compile.compiled import CompiledGraph
from ..solvers.arrays import Floats


class Restart:
    """Holds no compiled model, so that a graph does not keep one alive."""

    def __init__(self, compiled: CompiledGraph, values: list[Floats], y: Floats, maximise: bool) -> None:
        self._values, self._multipliers, self._maximise = values, compiled.multipliers(y), maximise
        self._groups = [(group.owner, group.scenarios.tobytes()) for group in compiled.groups]
        self._rows = compiled.nodes.source.rows

    def multipliers(self, compiled: CompiledGraph, maximise: bool) -> Floats | None:
        """None if a free variable has been added or given another value since. New rows get zero."""
        groups = [(group.owner, group.scenarios.tobytes()) for group in compiled.groups]
        same = (groups, maximise) == (self._groups, self._maximise) and all(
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
        old = dict(zip(map(id, self._rows), self._multipliers[-1][:, 0].tolist(), strict=True))
        of_nodes = np.array([old.get(id(row), 0.0) for row in compiled.nodes.source.rows])
        return compiled.solver_multipliers([*self._multipliers[:-1], of_nodes[:, None]])
