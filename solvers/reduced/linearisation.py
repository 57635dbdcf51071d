"""The derivatives along the feasible path at one point.

A vector of *quantities* holds the variables x, followed by the constraints' values c.
"""

import numpy as np

from ..arrays import Floats, Ints, as_slice
from ..nlp import Point
from .networks import WeightDerivative
from .space import ReducedSpace, SimulatedBatch


class LinearBatch:
    """One batch's part of a linearisation, in the *states* of its `Tangent`."""

    def __init__(self, space: ReducedSpace, blocks: SimulatedBatch, x: Floats) -> None:
        self.batch, self.tangent, self.inputs = blocks.batch, blocks.tangent, blocks.inputs(x)
        self.border = self.batch.border_variables[:, 0]
        self._border_span = as_slice(self.border)
        self.inverses, self.slopes = self.tangent.linearise(self.batch.model.jacobian(self.inputs))
        self._networks = [
            (
                WeightDerivative(weights, self.inputs),
                space.forcing(self.tangent, weights.network),
                weights.network,
            )
            for weights in blocks.weights
            if len(weights.free)
        ]

    def push(self, step: Floats) -> Floats:
        """Return the change of the states for a step of the border."""
        states = np.zeros((self.tangent.n_states, self.batch.lanes))
        states[self.tangent.n_inner :] = step[self.border, None]
        for derivative, forcing, _ in self._networks:
            forcing.add(self.inverses, derivative.push(step), states)
        self.tangent.sweep.add(self.slopes, states, states)
        return states

    def pull(self, states: Floats, gradients: Floats, lanes: Ints | None = None) -> None:
        """Add to gradients by the border, given a function's derivatives by the states, which it overwrites.

        The states have a column for each of some lanes, of which equally many in turn add to each gradient.
        """
        slopes = self.slopes if lanes is None else self.slopes.take(lanes, axis=1)
        self.tangent.sweep.transposed.add(slopes, states, states)
        if len(self.border):
            by_border = states[self.tangent.n_inner :].reshape(len(self.border), len(gradients), -1)
            gradients[:, self._border_span] += by_border.sum(axis=2).T
        for derivative, forcing, network in self._networks:
            inverses = self.inverses if lanes is None else self.inverses.take(lanes, axis=1)
            derivative.pull(forcing.transposed.times(inverses, states, len(network.rows)), lanes, gradients)

    def states_of(self, of_x: Floats, of_c: Floats) -> Floats:
        """Return the states' entries of two vectors, with zero for the border's variables."""
        batch, border = self.batch, np.zeros(self.batch.border_variables.shape)
        return batch.stack(batch.own_variables(of_x), batch.rows(of_c)[self.tangent.outputs], border)


class Linearisation:
    """The products and matrices that a step of the border needs. Every method is collective."""

    def __init__(self, space: ReducedSpace, point: Point) -> None:
        self.space, self._nlp, self.point = space, space.nlp, point
        self.parts = list(self._nlp.each(lambda blocks: LinearBatch(space, blocks, point.x), space.blocks))

    def push(self, step: Floats) -> Floats:
        """Return the change in the quantities for a step of the border."""
        change = np.zeros(len(self.point.x) + len(self.space.outputs))
        dx, dc = change[: len(self.point.x)], change[len(self.point.x) :]
        dx[: len(step)] = step

        def push_own(part: LinearBatch) -> Floats:
            """Store the change of the batch's variables, and return that of its outputs."""
            states, n = part.push(step), part.batch.model.n_variables
            part.batch.own_variables(dx)[:] = states[:n]
            return states[n : part.tangent.n_inner]

        for part, outputs in zip(self.parts, self._nlp.each(push_own, self.parts), strict=True):
            if len(outputs):
                rows = np.zeros((part.batch.model.n_rows, part.batch.lanes))
                rows[part.tangent.outputs] = outputs
                part.batch.add_rows(dc, rows)
        self._nlp.sum_constraints(dc)
        return change

    def pull(self, of_x: Floats, of_c: Floats) -> Floats:
        """Return the gradient by the border of a function with these derivatives by x and c."""
        size = self.space.size

        def pulled(part: LinearBatch) -> Floats:
            gradient = np.zeros(size)
            part.pull(part.states_of(of_x, of_c), gradient[None])
            return gradient

        return self._nlp.comm.add_up(sum(self._nlp.each(pulled, self.parts), np.zeros(size))) + of_x[:size]

    def multipliers(self, of_x: Floats, of_c: Floats) -> Floats:
        """Return `of_c`, completed so that the Lagrangian is stationary in the blocks' own variables."""
        y = of_c.copy()

        def complete(part: LinearBatch) -> None:
            states = part.states_of(of_x, of_c)
            part.tangent.sweep.transposed.add(part.slopes, states, states)
            part.tangent.multipliers.add(part.inverses, states, part.batch.own_constraints(y))

        list(self._nlp.each(complete, self.parts))
        return y

    def matrices(self, multipliers: Floats | None, watched: Ints) -> tuple[Floats, Floats]:
        """Return the reduced Hessian, and the gradients of some quantities, given in order, as rows.

        Without multipliers, the simulation's own curvature is left out, as Gauss-Newton does.
        """
        nlp, size, n = self._nlp, self.space.size, len(self.point.x)
        hessian, gradients = np.zeros((size, size)), np.zeros((len(watched), size))
        shared_rows = np.zeros((nlp.n_border_constraints, size))

        def among(start: int, stop: int) -> tuple[Ints, Ints]:
            places = np.arange(*np.searchsorted(watched, [start, stop]))
            return places, watched[places] - start

        def project(part: LinearBatch) -> tuple[Floats, Floats]:
            """Store the batch's own gradients, and return its parts of the Hessian and the border's rows."""
            batch, model, outputs, border = part.batch, part.batch.model, part.tangent.outputs, part.border
            responses = part.tangent.responses(part.slopes)
            places, indices = among(batch.variables.start, batch.variables.stop)
            gradients[places[:, None], border] = responses.reshape(len(border), -1)[:, indices].T
            # The outputs are the block's inequalities, then its parts of the border's rows.
            of_outputs = responses[:, model.n_variables :]
            places, indices = among(n + batch.constraints.start, n + batch.constraints.stop)
            rows, lanes = np.divmod(indices, batch.lanes)
            gradients[places[:, None], border] = of_outputs[:, np.searchsorted(outputs, rows), lanes].T
            values = model.hessian(part.inputs, None if multipliers is None else batch.rows(multipliers))
            projected = self.space.projection(model, multipliers is None)(values, responses)
            return projected, of_outputs[:, len(outputs) - len(batch.border_constraints) :].copy()

        parts = [part for part in self.parts if len(part.border)]
        for part, (projected, of_rows) in zip(parts, nlp.each(project, parts), strict=True):
            hessian[np.ix_(part.border, part.border)] += projected
            border_rows = np.broadcast_to(part.batch.border_constraints, of_rows.shape[1:])
            np.add.at(shared_rows, (border_rows, part.border[:, None, None]), of_rows)
        places, indices = among(0, size)
        gradients[places, indices] = 1.0
        places, indices = among(n, n + len(shared_rows))
        gradients[places] = nlp.comm.add_up(shared_rows)[indices]
        return nlp.comm.add_up(hessian), gradients
