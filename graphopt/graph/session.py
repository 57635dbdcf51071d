"""What a graph keeps from one solve for the next, so that a change of data compiles nothing."""

from dataclasses import dataclass

from pyomo.common.gc_manager import PauseGC

from ..compile.agreement import agreed
from ..compile.compiled import CompiledGraph
from ..compile.contents import refuse
from ..compile.nodes import NodeReader, Nodes
from ..compile.read import Source
from ..compile.table import Form
from ..compile.template import Group
from ..compile.watch import identical
from ..errors import ModelError
from ..solvers.comm import Communicator
from .outcome import Catalogue, Sheet
from .restart import Restart
from .scope import Scope


@dataclass(frozen=True, eq=False)
class Reading:
    """A graph as tables, with this rank's share of the scenarios."""

    scope: Scope
    nodes: Nodes
    groups: list[Group]
    catalogue: Catalogue
    #: Whether any expression had to be read.
    traced: bool

    @property
    def comm(self) -> Communicator:
        return self.catalogue.comm

    @property
    def sources(self) -> list[Source]:
        return [*(group.source for group in self.groups), self.nodes.source]


class Session:
    def __init__(self) -> None:
        self._reader: NodeReader | None = None
        self._forms: list[Form] = []
        self.compiled: CompiledGraph | None = None
        self.restart: Restart | None = None
        #: What the last solver would reuse, if it were given the same structure.
        self.analysis: object = None

    def read(self, scope: Scope, comm: Communicator) -> Reading:
        # Reading makes many small objects, each batch of which would set off a scan of the whole model.
        with PauseGC():
            return self._read(scope, comm)

    def _read(self, scope: Scope, comm: Communicator) -> Reading:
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
            Sheet(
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
        catalogue = Catalogue(
            scope, comm, maximise, sheets, source.variables, source.rows, nodes.index, reader.parameters
        )
        return Reading(scope, nodes, held, catalogue, traced)
