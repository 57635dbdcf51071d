"""All the numbers that a bound graph keeps from one solve to the next, in one vector."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyomo.environ as pyo

from ...compile.reading.output_expressions import Formulas
from ...compile.reading.read import Source
from ...solvers.arrays import Floats, Ints
from ..results.outcome import find
from .transfers import Evaluator, Transfer


class Table:
    """The inputs, and then the *state*: the values, multipliers and reduced gradient of a solution."""

    def __init__(self, source: Source, inputs: list[Any], guessed: list[Any]) -> None:
        """The inputs and the guessed variables are the source's own."""
        self._source, self.input_scalars, self._guessed_scalars = source, inputs, guessed
        n, m = self._sizes = len(source.variables), len(source.rows)
        self.numbers = np.zeros(len(inputs) + 2 * n + m)
        self.inputs, self.state = np.split(self.numbers, [len(inputs)])
        self.values, self.multipliers, self.reduced_gradient = np.split(self.state, [n, n + m])
        self.values[:], self.reduced_gradient[:] = source.arrays.lower[:, 0], np.nan
        #: The variables whose starting values are given, and those values.
        self.guessed, self.guesses = find(source.variables, guessed, "variable"), np.zeros(len(guessed))
        fixed = [place for place, item in enumerate(inputs) if item.ctype is pyo.Var]
        variables = find(source.variables, [inputs[place] for place in fixed], "variable")
        #: Copies the inputs that are variables to the values.
        self.fix_inputs = Transfer(self.values, variables, self.inputs, np.array(fixed, int))
        self._origins = np.arange(len(self.state))
        self.output_evaluator: Evaluator

    def twin(self) -> Table:
        """Return a table for the same graph, shift and outputs, whose numbers are still to be filled in."""
        other = Table(self._source, self.input_scalars, self._guessed_scalars)
        other._origins = self._origins
        other.output_evaluator = Evaluator(self._output_formulas, other.numbers, self._output_arguments)
        return other

    def state_places(self, variables: Ints, rows: Ints) -> Ints:
        """Those of the variables' values, of the rows' multipliers and of the variables' reduced gradient."""
        n, m = self._sizes
        return np.concatenate([variables, n + rows, n + m + variables])

    def places_of(self, scalars: Sequence[Any]) -> Ints:
        """Likewise, for variables and constraints, with a row for each. A constraint has its place twice."""
        n, m = self._sizes
        places = find([*self._source.variables, *self._source.rows], list(scalars), "variable or constraint")
        return np.column_stack([places, np.where(places < n, places + n + m, places)])

    def shift(self, targets: Sequence[Any], origins: Sequence[Any]) -> None:
        """Let a warm start take each target's numbers from its origin."""
        self._origins[self.places_of(targets)] = self.places_of(origins)

    def shifted(self, places: Ints) -> Ints:
        """Where a warm start finds what belongs at these places in the state."""
        return self._origins[places]

    def evaluator(self, expressions: Sequence[Any]) -> Evaluator:
        """For expressions in the source's variables and inputs."""
        formulas = Formulas(expressions, self.input_scalars)
        return Evaluator(formulas, self.numbers, self._arguments([*formulas.variables, *self.input_scalars]))

    def set_outputs(self, formulas: Formulas, arguments: Sequence[Any]) -> None:
        """The arguments are the source's. A constraint stands for its multiplier."""
        self._output_formulas, self._output_arguments = formulas, self._arguments(arguments)
        self.output_evaluator = Evaluator(formulas, self.numbers, self._output_arguments)

    def parts(self, numbers: Floats) -> list[Floats]:
        """The inputs, the values and the multipliers, from a matrix whose columns are like `numbers`."""
        parts = np.split(numbers, np.cumsum([len(self.inputs), *self._sizes]))
        return list(map(np.ascontiguousarray, parts[:3]))

    def pulled(self, numbers: Floats, of_outputs: Floats) -> Floats:
        """For such a matrix, the gradient by it of a weighted sum of the outputs."""
        gradient, places = np.zeros(numbers.shape), self._output_arguments
        np.add.at(gradient, places, self._output_formulas.gradient(numbers[places], of_outputs))
        return gradient

    def _arguments(self, scalars: Sequence[Any]) -> Ints:
        listed = [*self.input_scalars, *self._source.variables, *self._source.rows]
        # The first place counts for an input that is a variable.
        return len(listed) - 1 - find(listed[::-1], list(scalars), "variable or constraint")
