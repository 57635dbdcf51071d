"""Chains of dense layers inside a simulation, whose weights are shared by all the lanes.

The derivative of an output by a weight is a product of two signals, and is never formed. Products with all
those derivatives are matrix products over all the calls and lanes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from ..arrays import Floats, Ints, as_slice, largest, scatter
from ..dense_layers import ForwardPass, LayerShape, unpacked

#: Of the products with derivatives by the weights. It halves their time, and they only propose steps.
PRODUCT_TYPE = np.float32


class NetworkCalls:
    """The calls of one chain in a block. Whoever evaluates the block first sets the `weights`."""

    def __init__(self, shapes: tuple[LayerShape, ...], inputs: Ints, rows: Ints, results: Ints) -> None:
        """
        Args:
            inputs: For each call, the rows of the block's inputs that it reads.
            rows: The block's rows that get an output.
            results: For each of those, its call's number times the number of outputs, plus the output's.
        """
        self.shapes, self.inputs, self.rows, self.results = shapes, inputs, rows, results
        self.n_outputs = shapes[-1].width
        self.weights: Floats = np.zeros(sum(shape.n_weights for shape in shapes))
        self._latest: ForwardPass | None = None
        self._latest_weights: Floats | None = None

    def forward(self, inputs: Floats, calls: Ints | slice = slice(None)) -> ForwardPass:
        """The points are the calls of one lane after another. A linearisation asks twice for one pass."""
        points = inputs[self.inputs[calls]].transpose(2, 0, 1).reshape(-1, self.inputs.shape[1])
        latest = self._latest if self._latest_weights is self.weights else None
        if latest is None or not np.array_equal(latest.signals[0], points):
            latest = self._latest = ForwardPass(self.shapes, self.weights, points)
            self._latest_weights = self.weights
        return latest

    def outputs(self, inputs: Floats, calls: Ints | slice = slice(None)) -> Floats:
        """Return a row for each call and output."""
        return self.forward(inputs, calls).outputs.reshape(inputs.shape[1], -1).T

    def slopes(self, inputs: Floats, calls: Ints) -> Floats:
        """Return a row for each call, output and input."""
        return self.forward(inputs, calls).input_jacobian().swapaxes(0, 1).reshape(inputs.shape[1], -1).T

    def setter(self, chosen: Ints, variables: Ints) -> Callable[[Floats], None]:
        """Return a function that sets these variables of the block's inputs to the results for some rows."""
        calls, outputs = np.divmod(self.results[chosen], self.n_outputs)
        calls, renumbered = np.unique(calls, return_inverse=True)
        results = renumbered * self.n_outputs + outputs

        def set_variables(inputs: Floats) -> None:
            inputs[variables] = self.outputs(inputs, calls)[results]

        return set_variables


@dataclass(frozen=True, eq=False)
class NetworkWeights:
    """Where a network's weights come from."""

    network: NetworkCalls
    #: All the weights, with zero for those that are variables.
    constants: Floats
    #: Which are variables, and the place of each in the border.
    free: Ints
    places: Ints
    #: What each of those variables is multiplied by, in a rescaled NLP.
    units: Floats | None = None

    @cached_property
    def span(self) -> slice | None:
        """The weights as a slice of the border, if they are that. Nothing need then be gathered."""
        span, is_plain = as_slice(self.places), self.units is None and len(self.free) == len(self.constants)
        return span if is_plain and isinstance(span, slice) else None

    def change(self, step: Floats) -> Floats:
        """Return the change of all the weights for a step of the border."""
        if self.span is not None:
            return step[self.span]
        change = np.zeros(len(self.constants))
        change[self.free] = step[self.places] * (1.0 if self.units is None else self.units)
        return change

    def load(self, x: Floats) -> None:
        self.network.weights = self.constants + self.change(x)

    def add_gradients(self, by_weights: Floats, by_border: Floats) -> None:
        """The transpose of `change`, for a row of each."""
        if self.span is not None:
            by_border[:, self.span] += by_weights
            return
        by_border[:, : self._spread.shape[0]] += (self._spread @ by_weights.T).T

    @cached_property
    def _spread(self) -> scipy.sparse.csr_array:
        factors = np.ones(len(self.free)) if self.units is None else self.units
        shape = self.places.max(initial=0) + 1, len(self.constants)
        return scipy.sparse.csr_array((factors, (self.places, self.free)), shape)


class WeightDerivative:
    """The derivative of a network's rows by the border, at one point. Arrays have a column for each lane."""

    def __init__(self, weights: NetworkWeights, inputs: Floats) -> None:
        self._weights, self._network, self._lanes = weights, weights.network, inputs.shape[1]
        forward = self._network.forward(inputs)
        self._shapes = forward.shapes
        self._matrices = [matrix.astype(PRODUCT_TYPE) for matrix in forward.matrices]
        self._slopes = [
            slope.astype(PRODUCT_TYPE) if shape.activation else None
            for shape, slope in zip(self._shapes, forward.slopes, strict=True)
        ]
        #: Each layer's signal and then a 1, so that one product serves its matrix and its biases.
        self._signals = []
        for signal in forward.signals[:-1]:
            self._signals.append(np.ones((len(signal), signal.shape[1] + 1), PRODUCT_TYPE))
            self._signals[-1][:, :-1] = signal

    def push(self, step: Floats) -> Floats:
        """Return the change of the rows for a step of the border, with the calls' inputs held."""
        weights, size = _normalised(self._weights.change(step))
        change = None
        layers = zip(
            unpacked(self._shapes, weights), self._signals, self._matrices, self._slopes, strict=True
        )
        for (of_matrix, of_biases), signal, matrix, slope in layers:
            sums = signal @ np.concatenate([of_matrix.T, of_biases[None]])
            if change is not None:
                sums += change @ matrix.T
            change = sums if slope is None else np.multiply(sums, slope, out=sums)
        assert change is not None
        rows = change.reshape(self._lanes, -1).T[self._network.results]
        found: Floats = size * np.ascontiguousarray(rows, float)
        return found

    def pull(self, of_rows: Floats, lanes: Ints | None, gradients: Floats) -> None:
        """As `LinearBatch.pull`, given a function's derivatives by the rows."""
        network, count = self._network, len(gradients)
        n_results = len(network.inputs) * network.n_outputs
        places = network.results[:, None] + n_results * np.arange(of_rows.shape[1])
        adjoint, size = _normalised(scatter(places, of_rows, n_results * of_rows.shape[1]))
        adjoint = adjoint.reshape(-1, network.n_outputs)

        def picked(array: Floats) -> Floats:
            return array if lanes is None else array.reshape(self._lanes, -1)[lanes].reshape(len(adjoint), -1)

        found = np.empty((count, len(network.weights)), PRODUCT_TYPE)
        for depth, (of_matrix, of_biases) in reversed(list(enumerate(unpacked(self._shapes, found)))):
            if (slope := self._slopes[depth]) is not None:
                adjoint *= picked(slope)
            signal = picked(self._signals[depth])
            both = adjoint.reshape(count, -1, adjoint.shape[1]).mT @ signal.reshape(
                count, -1, signal.shape[1]
            )
            of_matrix[:], of_biases[:] = both[:, :, :-1], both[:, :, -1]
            if depth:
                adjoint = adjoint @ self._matrices[depth]
        self._weights.add_gradients(np.multiply(found, size, dtype=gradients.dtype), gradients)


def _normalised(values: Floats) -> tuple[Floats, float]:
    """Return the values over their size, which single precision can then hold, and that size."""
    size = largest(values) or 1.0
    return (values / size).astype(PRODUCT_TYPE), size
