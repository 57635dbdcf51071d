"""What a graph keeps from one solve for the next, so that a change of data compiles nothing."""

from dataclasses import dataclass

import numpy as np
from pyomo.common.gc_manager import PauseGC

from ...compile.blocks.compiled import CompiledGraph
from ...compile.expressions.edit_detector import identical
from ...compile.reading.contents import refuse
from ...compile.reading.model_arrays import ModelStructure
from ...compile.reading.nodes import NodeReader, Nodes
from ...compile.reading.rank_agreement import agreed
from ...compile.reading.read import Source
from ...compile.reading.template import Group
from ...errors import ModelError
from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ..results.outcome import ComponentIndex, ScenarioColumns
from ..store.active_model import ActiveModel


@dataclass(frozen=True, eq=False)
class GraphArrays:
    """A graph as tables, with this rank's share of the scenarios."""

    scope: ActiveModel
    nodes: Nodes
    groups: list[Group]
    catalogue: ComponentIndex
    #: Whether any expression had to be read.
    traced: bool

    @property
    def comm(self) -> Communicator:
        return self.catalogue.comm

    @property
    def sources(self) -> list[Source]:
        return [*(group.source for group in self.groups), self.nodes.source]


class SavedMultipliers:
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


class Session:
    def __init__(self) -> None:
        self._reader: NodeReader | None = None
        self._forms: list[ModelStructure] = []
        self.compiled: CompiledGraph | None = None
        self.restart: SavedMultipliers | None = None
        #: What the last solver would reuse, if it were given the same structure.
        self.analysis: object = None

    def read(self, scope: ActiveModel, comm: Communicator) -> GraphArrays:
        # Reading makes many small objects, each batch of which would set off a scan of the whole model.
        with PauseGC():
            return self._read(scope, comm)

    def _read(self, scope: ActiveModel, comm: Communicator) -> GraphArrays:
        if not scope.nodes and not scope.sets:
            raise ModelError("The graph has no nodes")
        refuse(scope.others)
        solved = [scenarios.solved_values(comm) for scenarios in scope.sets.values()]
        groups: dict[str, list[Group]] = {}
        with comm.together():
            first_rank = 0
            for (name, scenarios), values in zip(scope.sets.items(), solved, strict=True):
                groups[name] = scenarios.groups(comm, first_rank, values)
                first_rank += len(scenarios)
        senses = {
            (name, sense) for name, found in groups.items() for group in found for sense in group.senses
        }
        maximise = scope.maximises(item for part in comm.gather(senses) for item in part)
        with comm.together():
            rows = scope.contents, scope.links, scope.objectives
            if (reader := self._reader) is None or not reader.describes(*rows):
                # The old ones may be large.
                self._reader = self.compiled = self.analysis = reader = None
                self._reader = reader = NodeReader(*rows, scope.parts.describe)
            nodes = reader.read(scope.is_scaled)
        if comm.size > 1:
            outlines = [scenarios.outline(groups[name]) for name, scenarios in scope.sets.items()]
            nodes = agreed(nodes, reader.names, outlines, comm)

        held = [group for found in groups.values() for group in found]
        forms = [*(group.source.table.form for group in held), nodes.source.table.form]
        traced, self._forms = not identical(forms, self._forms), forms
        sheets = [
            ScenarioColumns(
                group.owner,
                group.scenarios,
                group.model,
                group.source.variables,
                group.source.rows,
                group.linked,
            )
            for group in held
        ]
        source = nodes.source
        catalogue = ComponentIndex(
            scope, comm, maximise, sheets, source.variables, source.rows, nodes.index, reader.parameters
        )
        return GraphArrays(scope, nodes, held, catalogue, traced)
