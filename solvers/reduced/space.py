"""The NLP as a function of its border variables alone.

A vector of *quantities* holds the variables x, followed by the constraints' values c.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..arrays import Bools, Floats, Ints
from ..blocks import Batch, BlockModel
from ..nlp import BlockNLP, Point
from .curvature import Projection
from .simulation import Simulation
from .tangent import Tangent

# The reduced Hessian is dense.
_LARGEST_BORDER = 6000


@dataclass(frozen=True, eq=False)
class _Blocks:
    batch: Batch
    simulation: Simulation
    tangent: Tangent
    targets: Floats
    pivots: Floats


class ReducedSpace:
    def __init__(self, nlp: BlockNLP, blocks: list[_Blocks]) -> None:
        self.nlp = nlp
        self.blocks = blocks
        self.size = nlp.n_border_variables
        self.projection = cache(Projection)
        #: The constraints that a simulation does not meet by itself.
        self.outputs: Bools = nlp.row_lower != nlp.row_upper
        self.outputs[: nlp.n_border_constraints] = True

    @classmethod
    def find(cls, nlp: BlockNLP, x: Floats) -> "ReducedSpace | None":
        """None unless all the blocks are simulations that share one border, and some are nonlinear."""
        if not 0 < nlp.n_border_variables <= _LARGEST_BORDER:
            return None

        @cache
        def analyse(model: BlockModel, equalities: bytes) -> tuple[Simulation, Tangent] | None:
            simulation = Simulation.find(model, np.frombuffer(equalities, bool))
            return None if simulation is None else (simulation, Tangent(simulation))

        blocks, nonlinear = [], False
        equal = nlp.row_lower == nlp.row_upper
        for batch in nlp.batches:
            equalities = batch.own_constraints(equal)
            alike = batch.border_variables.shape[1] == 1 and (equalities == equalities[:, :1]).all()
            if not alike or (found := analyse(batch.model, equalities[:, 0].tobytes())) is None:
                break
            simulation, tangent = found
            targets = batch.own_constraints(nlp.row_lower)
            blocks.append(_Blocks(batch, simulation, tangent, targets, simulation.pivots(batch.inputs(x))))
            nonlinear |= not batch.model.constant_entries[simulation.determined >= 0].all()
        if nlp.comm.any(len(blocks) < len(nlp.batches)) or not nlp.comm.any(nonlinear):
            return None
        return cls(nlp, blocks)

    def simulate(self, guess: Floats, border: Floats) -> Point:
        """The point on the feasible path at this border. Implicit stages start from `guess`."""
        x = guess.copy()
        x[: self.size] = border

        def run(blocks: _Blocks) -> Floats:
            inputs = blocks.batch.inputs(x)
            values = blocks.simulation.run(inputs, blocks.targets, blocks.pivots)
            blocks.batch.own_variables(x)[:] = inputs[: blocks.batch.model.n_variables]
            return values

        return Point(self.nlp, x, map(run, self.blocks))


class Linearisation:
    """The derivatives along the feasible path at one point."""

    def __init__(self, space: ReducedSpace, point: Point) -> None:
        self._space, self._nlp, self._point = space, space.nlp, point
        self._parts = [
            (blocks, *blocks.tangent.linearise(blocks.batch.model.jacobian(blocks.batch.inputs(point.x))))
            for blocks in space.blocks
        ]

    def push(self, step: Floats) -> Floats:
        """The change in the quantities for a step of the border."""
        change = np.zeros(len(self._point.x) + len(self._space.outputs))
        dx, dc = change[: len(self._point.x)], change[len(self._point.x) :]
        dx[: len(step)] = step
        for blocks, _, slopes in self._parts:
            batch, tangent, n = blocks.batch, blocks.tangent, blocks.batch.model.n_variables
            states = np.zeros((tangent.n_states, batch.lanes))
            states[tangent.n_inner :] = step[batch.border_variables]
            tangent.sweep.add(slopes, states, states)
            batch.own_variables(dx)[:] = states[:n]
            if len(tangent.outputs):
                rows = np.zeros((batch.model.n_rows, batch.lanes))
                rows[tangent.outputs] = states[n : tangent.n_inner]
                batch.add_rows(dc, rows)
        self._nlp.sum_constraints(dc)
        return change

    def _adjoints(self, of_x: Floats, of_c: Floats) -> Iterator[tuple[_Blocks, Floats, Floats]]:
        for blocks, inverses, slopes in self._parts:
            batch, tangent = blocks.batch, blocks.tangent
            border = np.zeros(batch.border_variables.shape)
            states = batch.stack(batch.own_variables(of_x), batch.rows(of_c)[tangent.outputs], border)
            tangent.sweep.transposed.add(slopes, states, states)
            yield blocks, inverses, states

    def pull(self, of_x: Floats, of_c: Floats) -> Floats:
        """The gradient by the border of a function with these derivatives by x and c."""
        gradient = np.zeros(self._space.size)
        for blocks, _, states in self._adjoints(of_x, of_c):
            gradient[blocks.batch.border_variables[:, 0]] += states[blocks.tangent.n_inner :].sum(axis=1)
        return self._nlp.comm.add_up(gradient) + of_x[: len(gradient)]

    def multipliers(self, of_x: Floats, of_c: Floats) -> Floats:
        """`of_c`, completed so that the Lagrangian is stationary in the blocks' own variables."""
        y = of_c.copy()
        for blocks, inverses, states in self._adjoints(of_x, of_c):
            blocks.tangent.multipliers.add(inverses, states, blocks.batch.own_constraints(y))
        return y

    def matrices(self, multipliers: Floats | None, watched: Ints) -> tuple[Floats, Floats]:
        """The reduced Hessian, and the gradients of some quantities, given in order, as rows.

        Without multipliers, the simulation's own curvature is left out, as Gauss-Newton does.
        """
        nlp, size, n = self._nlp, self._space.size, len(self._point.x)
        hessian, gradients = np.zeros((size, size)), np.zeros((len(watched), size))
        shared_rows = np.zeros((nlp.n_border_constraints, size))

        def among(start: int, stop: int) -> tuple[Ints, Ints]:
            places = np.arange(*np.searchsorted(watched, [start, stop]))
            return places, watched[places] - start

        for blocks, _, slopes in self._parts:
            batch, model, outputs = blocks.batch, blocks.batch.model, blocks.tangent.outputs
            border = batch.border_variables[:, 0]
            if not len(border):
                continue
            responses = blocks.tangent.responses(slopes)
            values = model.hessian(
                batch.inputs(self._point.x), None if multipliers is None else batch.rows(multipliers)
            )
            hessian[np.ix_(border, border)] += self._space.projection(model, multipliers is None)(
                values, responses
            )
            places, indices = among(batch.variables.start, batch.variables.stop)
            gradients[places[:, None], border] = responses.reshape(len(border), -1)[:, indices].T
            if len(outputs):
                places, indices = among(n + batch.constraints.start, n + batch.constraints.stop)
                rows, lanes = np.divmod(indices, batch.lanes)
                gradients[places[:, None], border] = responses[
                    :, model.n_variables + np.searchsorted(outputs, rows), lanes
                ].T
                shared = responses[:, blocks.tangent.n_inner - len(batch.border_constraints) :]
                np.add.at(
                    shared_rows,
                    (batch.border_constraints + np.zeros(batch.lanes, int), border[:, None, None]),
                    shared,
                )
        places, indices = among(0, size)
        gradients[places, indices] = 1.0
        places, indices = among(n, n + len(shared_rows))
        gradients[places] = nlp.comm.add_up(shared_rows)[indices]
        return nlp.comm.add_up(hessian), gradients
