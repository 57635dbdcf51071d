"""Differentiates many solves of a bound graph at once, as the scenarios of its template."""

from typing import Any, NamedTuple

import numpy as np

from ...compile.blocks.compiled import CompiledGraph
from ...compile.blocks.dependence import Wiring
from ...compile.blocks.link_duals import Multipliers
from ...compile.blocks.sensitivity import Factorisation, Motion, Sensitivity
from ...solvers.arrays import Floats
from ...solvers.check.conditioning import Conditioning
from ...solvers.comm import Communicator
from ...solvers.nlp import Units
from ..solving.session import Session
from ..store.active_model import ActiveModel
from ..store.graph_data import GraphData
from ..store.scenarios import Scenarios
from .table import Table
from .template import Named

_MOST_SIZES = 8  # of batches, whose layouts are kept


class SolveUnits(NamedTuple):
    """The units of a solve, for the template's variables and rows. Equal units compare equal."""

    variables: bytes
    rows: bytes
    objective: float

    @classmethod
    def of(cls, compiled: CompiledGraph) -> SolveUnits | None:
        """None for the model's own."""
        conditioning = compiled.conditioning
        if not isinstance(conditioning, Conditioning) or (units := conditioning.units) is None:
            return None
        variables, rows = compiled.values(units.variables, change=True), compiled.multipliers(units.rows)
        return cls(variables[0].tobytes(), rows[0].tobytes(), units.objective)

    def for_lanes(self, compiled: CompiledGraph) -> Units:
        lanes, none = compiled.sources[0].arrays.lanes, np.empty((0, 1))
        variables, rows = (np.frombuffer(sizes)[:, None].repeat(lanes, 1) for sizes in self[:2])
        # A variable that was frozen has no unit.
        variables[variables == 0] = 1.0
        return Units(
            compiled.solver_values([variables, none]),
            compiled.solver_multipliers([rows, none]),
            self.objective,
        )


class Pullback:
    """It takes copies of a table's `numbers` after solves, with a row for each."""

    def __init__(self, entry: Scenarios, inputs: Named, table: Table) -> None:
        self._entry, self._inputs, self._table = entry, inputs, table
        self._graphs: dict[int, tuple[GraphData, Session]] = {}
        self._wirings: list[Wiring] = []

    def gradient(self, numbers: Floats, units: SolveUnits | None, of_outputs: Floats) -> Floats:
        """By the inputs, for these weights on the outputs."""
        inputs, values, multipliers = self._table.parts(numbers.T)
        of_inputs, of_values, of_multipliers = self._table.parts(self._table.pulled(numbers.T, of_outputs.T))
        compiled, none = self._compiled(inputs.T), np.empty((0, 1))
        compiled.conditioning = Conditioning(units and units.for_lanes(compiled), 1.0, 0.0)
        sources = compiled.sources
        self._wirings = self._wirings or [
            Wiring(sources[0], self._table.input_scalars),
            Wiring(sources[1], []),
        ]
        sensitivity = Sensitivity(
            Factorisation(compiled, [values, none], [multipliers, none], None),
            [wiring.at(source, {}) for wiring, source in zip(self._wirings, sources, strict=True)],
        )
        no_links: Any = [np.empty((0, len(numbers)))]
        weights = Motion([of_values, none], Multipliers([of_multipliers, none], no_links), 0.0)
        return (of_inputs + sensitivity.reverse(weights)[0]).T

    def _compiled(self, inputs: Floats) -> CompiledGraph:
        size = len(inputs)
        if (found := self._graphs.pop(size, None)) is None:
            found = GraphData(), Session()
            found[0].scenarios["entry"] = self._entry.resized(size)
        if len(self._graphs) == _MOST_SIZES:
            del self._graphs[next(iter(self._graphs))]
        graph_data, session = self._graphs[size] = found
        graph_data.scenarios["entry"].set_data(self._inputs.data(inputs))
        read = session.read(ActiveModel(graph_data), Communicator())
        session.compiled = CompiledGraph(read.nodes, read.groups, read.comm, session.compiled)
        return session.compiled
