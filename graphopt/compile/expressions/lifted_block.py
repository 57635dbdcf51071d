"""A block with its intermediates as variables of its own, for the matrix-free feasible-path step.

Each intermediate u gets the row `its value − u = 0`. So every tape is narrow, and the weights of dense layers
are no columns at all: a `NetworkCalls` holds them once for all the lanes, and adds its outputs to those rows.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy

from ...solvers.arrays import Bools, Floats, Ints, distinct, groups, positions
from ...solvers.blocks import BlockModel, Function, SimulationStage, Sparsity
from ...solvers.reduced.lifting import LiftedBlock
from ...solvers.reduced.networks import NetworkCalls, NetworkWeights
from ..callbacks.dense_layer import Chain
from .block_model import CompiledBlock
from .calling_block import Uses, alike_columns
from .intermediates import Lifted
from .shapes import NEGATED, Terms


class BlockLifter:
    """Numbers a block anew: its own variables and rows, then the intermediates, then the border's."""

    def __init__(self, whole: CompiledBlock, parts: Lifted, calls: list[tuple[Any, Uses]]) -> None:
        """`calls` are as `distinct_calls` gives them, and all are of dense layers."""
        n, m, count = whole.n_variables, whole.n_constraints, len(parts.levels)
        self._whole, self._first_data = whole, whole.n_columns + count
        self._first_literal = self._first_data + whole.n_data
        terms = [item for item in parts.terms if not item.shape.has_calls]
        self._chains = [
            (box, uses.among(alike))
            for box, uses in calls
            for alike in alike_columns(uses.operands[box.fan_in :])
        ]

        # Only what a tape or a first layer reads stays in the inputs. A literal among those is data.
        in_layers = distinct(np.empty(0, int), *(uses.operands[: box.fan_in] for box, uses in self._chains))
        read = distinct(in_layers, *(item.leaves[item.leaves < self._first_literal] for item in terms))
        self._border, self._constants = (
            read[(read >= n) & (read < whole.n_columns)],
            read[read >= self._first_data],
        )
        intermediates = whole.n_columns + np.arange(count)
        order = np.concatenate([np.arange(n), intermediates, self._border, self._constants])
        leaves = positions(order, self._first_literal + len(whole.shared))
        in_tapes = np.append(leaves[: self._first_literal], len(order) + np.arange(len(whole.shared)))
        definitions = whole.n_rows + np.arange(count)
        rows = positions(np.r_[:m, definitions, m : whole.n_rows], whole.n_rows + count)

        terms.append(Terms(NEGATED, intermediates[None], definitions[None]))
        sizes = len(self._constants), n + count + len(self._border), len(rows), n + count, m + count
        tapes = CompiledBlock([item.renumber(in_tapes, rows) for item in terms], whole.shared, *sizes)
        self._networks = [_network_of(box, uses, leaves, rows) for box, uses in self._chains]
        self._model = TapesAndNetworks(tapes, self._networks) if self._networks else tapes
        self._stages = [SimulationStage(m + members, n + members) for _, members in groups(parts.levels)]

    def lifted(self, data: Floats) -> LiftedBlock | None:
        """None if some weight is not the same in all the lanes."""
        whole, weights = self._whole, []
        for (box, uses), network in zip(self._chains, self._networks, strict=True):
            leaves = uses.operands[box.fan_in :, 0]
            is_free = (leaves >= whole.n_variables) & (leaves < whole.n_columns)
            if (leaves[~is_free] < self._first_data).any():
                return None
            given = data[leaves[~is_free & (leaves < self._first_literal)] - self._first_data]
            if (given != given[:, :1]).any():
                return None
            constants = np.zeros(len(leaves))
            constants[~is_free] = self._numbers(leaves[~is_free], data[:, :1])[:, 0]
            columns = leaves[is_free] - whole.n_variables
            weights.append(NetworkWeights(network, constants, np.flatnonzero(is_free), columns))
        border = self._border - whole.n_variables
        return LiftedBlock(self._model, self._numbers(self._constants, data), border, weights, self._stages)

    def _numbers(self, leaves: Ints, data: Floats) -> Floats:
        """Return the values of some rows of data and literals, in each lane."""
        is_data, found = leaves < self._first_literal, np.empty((len(leaves), data.shape[1]))
        found[is_data] = data[leaves[is_data] - self._first_data]
        found[~is_data] = self._whole.shared[leaves[~is_data] - self._first_literal, None]
        return found


def _network_of(box: Chain, uses: Uses, leaves: Ints, rows: Ints) -> NetworkCalls:
    inputs = leaves[uses.operands[: box.fan_in].T]
    return NetworkCalls(box.shapes, inputs, rows[uses.rows], uses.calls * box.n_outputs + uses.outputs)


class _Part(NamedTuple):
    """Some calls of a network, and the matrix that adds their outputs or their slopes to a result."""

    network: NetworkCalls
    calls: Ints
    spread: "scipy.sparse.csr_array"  # noqa: UP037  # `NamedTuple` would import it.


class TapesAndNetworks(BlockModel):
    """Its second derivatives are those of the tapes alone, which is all that Gauss-Newton asks for."""

    def __init__(self, tapes: CompiledBlock, networks: list[NetworkCalls]) -> None:
        self._tapes, self._networks = tapes, networks
        self.n_variables, self.n_constraints = tapes.n_variables, tapes.n_constraints
        self.n_columns, self.n_rows = tapes.n_columns, tapes.n_rows
        keys = [tapes.jacobian_sparsity.rows * self.n_columns + tapes.jacobian_sparsity.columns]
        for network in networks:
            columns = network.inputs[network.results // network.n_outputs]
            keys.append(
                np.where(columns < self.n_columns, network.rows[:, None] * self.n_columns + columns, -1)
            )
        used = distinct([-1], *keys)
        self._sparsity = Sparsity(*np.divmod(used[1:], self.n_columns))
        #: The entry that each of the tapes' adds to, and that for each row and input of a network, or -1.
        self._tape_entries, *self._network_entries = (used.searchsorted(part) - 1 for part in keys)

    @property
    def jacobian_sparsity(self) -> Sparsity:
        return self._sparsity

    @cached_property
    def constant_entries(self) -> Bools:
        constant = np.zeros(len(self._sparsity.rows), bool)
        constant[self._tape_entries] = self._tapes.constant_entries
        return constant

    @property
    def fragile_columns(self) -> Bools:
        return self._tapes.fragile_columns

    def hessian_sparsity(self, gauss_newton: bool = False) -> Sparsity:
        return self._tapes.hessian_sparsity(gauss_newton)

    def hessian(self, inputs: Floats, multipliers: Floats | None, objective_factor: float = 1.0) -> Floats:
        return self._tapes.hessian(inputs, multipliers, objective_factor)

    def gradient(self, inputs: Floats) -> Floats:
        return self._tapes.gradient(inputs)

    def values(self, inputs: Floats) -> Floats:
        values = self._tapes.values(inputs)
        for network in self._networks:
            values[network.rows] += network.outputs(inputs)[network.results]
        return values

    @cached_property
    def _whole_jacobian(self) -> Function:
        return self._jacobian_of(self._tapes.jacobian, np.arange(len(self._sparsity.rows)))

    def jacobian(self, inputs: Floats) -> Floats:
        return self._whole_jacobian(inputs)

    def _parts(self, places: Ints, size: int, targets: Sequence[Ints]) -> Iterator[_Part]:
        """Each network has a row of `targets` for each of its rows. Those with a place go there."""
        for network, own in zip(self._networks, targets, strict=True):
            uses, columns = np.nonzero(places[own] >= 0)
            if len(uses):
                calls, outputs = np.divmod(network.results[uses], network.n_outputs)
                calls, renumbered = np.unique(calls, return_inverse=True)
                sources = (renumbered * network.n_outputs + outputs) * own.shape[1] + columns
                shape = size, len(calls) * network.n_outputs * own.shape[1]
                spread = scipy.sparse.csr_array(
                    (np.ones(len(uses)), (places[own[uses, columns]], sources)), shape
                )
                yield _Part(network, calls, spread)

    def _values_of(self, of_tapes: Function, rows: Ints) -> Function:
        targets = [network.rows[:, None] for network in self._networks]
        parts = list(self._parts(positions(rows, self.n_rows + 1), len(rows), targets))

        def values(inputs: Floats) -> Floats:
            found = of_tapes(inputs)
            for network, calls, spread in parts:
                found += spread @ network.outputs(inputs, calls)
            return found

        return values

    def _jacobian_of(self, of_tapes: Function, entries: Ints) -> Function:
        """`of_tapes` gives those of the entries that are the tapes', in order."""
        is_taped = np.isin(entries, self._tape_entries)
        if is_taped.all():
            return of_tapes
        places = positions(entries, len(self._sparsity.rows) + 1)
        parts = list(self._parts(places, len(entries), self._network_entries))

        def jacobian(inputs: Floats) -> Floats:
            found = np.zeros((len(entries), inputs.shape[1]))
            found[is_taped] = of_tapes(inputs)
            for network, calls, spread in parts:
                found += spread @ network.slopes(inputs, calls)
            return found

        return jacobian

    def subsystems(self, rows: Sequence[Ints], entries: Sequence[Ints]) -> list[tuple[Function, Function]]:
        in_tapes = positions(self._tape_entries, len(self._sparsity.rows))
        taped = self._tapes.subsystems(rows, [in_tapes[part][in_tapes[part] >= 0] for part in entries])
        return [
            (self._values_of(values, of_rows), self._jacobian_of(jacobian, of_entries))
            for (values, jacobian), of_rows, of_entries in zip(taped, rows, entries, strict=True)
        ]

    @cached_property
    def _callers(self) -> tuple[Ints, Ints]:
        """For each row, the network that adds to it or -1, and its place among that network's rows."""
        numbers, places = np.full((2, self.n_rows), -1)
        for number, network in enumerate(self._networks):
            numbers[network.rows], places[network.rows] = number, np.arange(len(network.rows))
        return numbers, places

    def substitution(self, stages: Sequence[SimulationStage]) -> Callable[[Floats, Floats, Floats], None]:
        """Runs of the tapes' stages alternate with calls. A call's row has no term but its own variable."""
        numbers, places = self._callers
        runs: list[list[SimulationStage]] = [[]]
        calls: list[list[Callable[[Floats], None]]] = []
        for rows, variables in stages:
            due = []
            for number, members in groups(numbers[rows]):
                if number < 0:
                    runs[-1].append(SimulationStage(rows[members], variables[members]))
                else:
                    due.append(self._networks[number].setter(places[rows[members]], variables[members]))
            if due:
                calls.append(due)
                runs.append([])
        programs = iter(self._tapes.substitutions(list(filter(None, runs))))
        steps = [(next(programs) if run else None, due) for run, due in zip(runs, [*calls, []], strict=True)]

        def substitute(inputs: Floats, targets: Floats, pivots: Floats) -> None:
            for program, due in steps:
                if program is not None:
                    program(inputs, targets, pivots)
                for call in due:
                    call(inputs)

        return substitute
