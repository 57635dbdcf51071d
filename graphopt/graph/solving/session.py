"""What a graph keeps from one solve for the next, so that a change of data compiles nothing."""

from dataclasses import dataclass

import numpy as np

from ...compile.blocks.compiled import CompiledGraph
from ...compile.expressions.edit_detector import identical
from ...compile.reading.contents import refuse
from ...compile.reading.model_arrays import ModelArrays, ModelStructure
from ...compile.reading.nodes import NodeReader, Nodes
from ...compile.reading.rank_agreement import agreed
from ...compile.reading.read import Source
from ...compile.reading.template import Group
from ...errors import ModelError
from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ...solvers.process import paused_collection
from ..results.outcome import ComponentIndex, ScenarioColumns
from ..store.active_model import ActiveModel
from .tree_variables import with_stand_ins


@dataclass(frozen=True, eq=False)
class GraphArrays:
    """A graph as arrays, with this rank's share of the scenarios."""

    active_model: ActiveModel
    nodes: Nodes
    groups: list[Group]
    components: ComponentIndex
    #: Whether any expression had to be read.
    traced: bool

    @property
    def comm(self) -> Communicator:
        return self.components.comm

    @property
    def sources(self) -> list[Source]:
        return [*(group.source for group in self.groups), self.nodes.source]


class SavedMultipliers:
    """It outlasts the compiled graph, so that a new link or a removed one keeps the other duals."""

    def __init__(
        self, compiled: CompiledGraph, values: list[Floats], multipliers: list[Floats], sign: float
    ) -> None:
        """`values` are those of the model's own variables. Any that the compiler adds follow from them."""
        self._values, self._multipliers, self._sign = values, multipliers, sign
        self._shapes = [source.arrays.lower.shape for source in compiled.sources]
        self._groups = [(group.owner, group.scenarios.tobytes()) for group in compiled.groups]
        self._rows = compiled.nodes.source.rows

    def multipliers(self, compiled: CompiledGraph, sign: float) -> Floats | None:
        """None if a free variable has been added or given another value since. New rows get zero."""
        groups = [(group.owner, group.scenarios.tobytes()) for group in compiled.groups]
        shapes = [source.arrays.lower.shape for source in compiled.sources]
        same = (groups, shapes, sign) == (self._groups, self._shapes, self._sign) and all(
            _starts_from(values, source.arrays)
            for values, source in zip(self._values, compiled.sources, strict=True)
        )
        # A function may have built other rows this time.
        same = same and all(
            group.source.arrays.row_lower.shape == old.shape
            for group, old in zip(compiled.groups, self._multipliers, strict=False)
        )
        if compiled.comm.any(not same):
            return None
        of_nodes, rows = self._multipliers[-1], compiled.nodes.source.rows
        if rows is not self._rows:
            old = dict(zip(map(id, self._rows), of_nodes[:, 0].tolist(), strict=True))
            of_nodes = np.array([old.get(id(row), 0.0) for row in rows])[:, None]
        return compiled.solver_multipliers([*self._multipliers[:-1], of_nodes])


def _starts_from(values: Floats, arrays: ModelArrays) -> bool:
    """Whether the first variables have these values, unless their bounds fix them."""
    own = slice(len(values))
    return bool(((arrays.initial_values[own] == values) | (arrays.lower[own] >= arrays.upper[own])).all())


class Session:
    """A session keeps traced code, the compiled NLP and the last multipliers from one solve to the next."""

    def __init__(self) -> None:
        self._reader: NodeReader | None = None
        self._structures: list[ModelStructure] = []
        self.compiled: CompiledGraph | None = None
        self.restart: SavedMultipliers | None = None
        #: What the last solver would reuse, if it were given the same structure.
        self.analysis: object = None

    def read(self, active_model: ActiveModel, comm: Communicator) -> GraphArrays:
        # Reading makes many small objects, each batch of which would set off a scan of the whole model.
        with paused_collection:
            return self._read(active_model, comm)

    def _read(self, active_model: ActiveModel, comm: Communicator) -> GraphArrays:
        if not active_model.nodes and not active_model.sets:
            raise ModelError("The graph has no nodes")
        refuse(active_model.others)
        solved = [scenarios.solved_values(comm) for scenarios in active_model.sets.values()]
        groups: dict[str, list[Group]] = {}
        with comm.together():
            first_rank = 0
            for (name, scenarios), values in zip(active_model.sets.items(), solved, strict=True):
                groups[name] = scenarios.groups(comm, first_rank, values, active_model.uses[name])
                first_rank += len(scenarios)
        senses = {
            (name, sense) for name, found in groups.items() for group in found for sense in group.senses
        }
        maximise = active_model.maximises(item for part in comm.gather(senses) for item in part)
        with comm.together():
            rows = active_model.contents, active_model.links, active_model.objectives
            if (reader := self._reader) is None or not reader.describes(*rows):
                # The old ones may be large.
                self._reader = self.compiled = self.analysis = reader = None
                self._reader = reader = NodeReader(*rows, active_model.graph_data.describe)
            nodes = reader.read(active_model.is_scaled)
        if comm.size > 1:
            outlines = [scenarios.outline(groups[name]) for name, scenarios in active_model.sets.items()]
            nodes = agreed(nodes, reader.names, outlines, comm)

        held = [group for found in groups.values() for group in found]
        nodes, held = with_stand_ins(nodes, held, active_model, comm)
        structures = [*(group.source.arrays.structure for group in held), nodes.source.arrays.structure]
        traced, self._structures = not identical(structures, self._structures), structures
        scenario_columns = [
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
        components = ComponentIndex(
            active_model,
            comm,
            maximise,
            scenario_columns,
            source.variables,
            source.rows,
            nodes.index,
            reader.parameters,
        )
        return GraphArrays(active_model, nodes, held, components, traced)
