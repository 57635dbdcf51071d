"""The derivatives along the feasible path at one point.

A vector of *quantities* holds the variables x, followed by the constraints' values c.
"""

from collections.abc import Iterator

import numpy as np

from ..arrays import Floats, Ints
from ..nlp import Point
from .space import ReducedSpace, SimulatedBatch


class Linearisation:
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

    def _adjoints(self, of_x: Floats, of_c: Floats) -> Iterator[tuple[SimulatedBatch, Floats, Floats]]:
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
        nlp, size, x, n = self._nlp, self._space.size, self._point.x, len(self._point.x)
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
            values = model.hessian(batch.inputs(x), None if multipliers is None else batch.rows(multipliers))
            project = self._space.projection(model, multipliers is None)
            hessian[np.ix_(border, border)] += project(values, responses)

            places, indices = among(batch.variables.start, batch.variables.stop)
            gradients[places[:, None], border] = responses.reshape(len(border), -1)[:, indices].T
            # The outputs are the block's inequalities, then its parts of the border's rows.
            of_outputs = responses[:, model.n_variables :]
            places, indices = among(n + batch.constraints.start, n + batch.constraints.stop)
            rows, lanes = np.divmod(indices, batch.lanes)
            gradients[places[:, None], border] = of_outputs[:, np.searchsorted(outputs, rows), lanes].T
            parts = of_outputs[:, len(outputs) - len(batch.border_constraints) :]
            border_rows = np.broadcast_to(batch.border_constraints, parts.shape[1:])
            np.add.at(shared_rows, (border_rows, border[:, None, None]), parts)
        places, indices = among(0, size)
        gradients[places, indices] = 1.0
        places, indices = among(n, n + len(shared_rows))
        gradients[places] = nlp.comm.add_up(shared_rows)[indices]
        return nlp.comm.add_up(hessian), gradients
