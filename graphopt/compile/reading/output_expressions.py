"""Expressions as a function of their variables and of some parameters, for many lanes at once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Floats
from ...solvers.tapes import TapeCall
from ..expressions.shapes import split_into_terms
from ..expressions.trace import Unsupported, trace
from .model_arrays import ModelStructure
from .read import numbers


class Formulas:
    """Compiled expressions, whose arguments are their `variables` and then the given parameters.

    Matrices have a column for each lane.
    """

    def __init__(self, expressions: Sequence[Any], parameters: Sequence[Any]) -> None:
        try:
            code, leaves = trace(expressions)
        except Unsupported as error:
            raise ModelError(f"An output {error}") from None
        self.variables = [
            leaf for leaf, is_variable in zip(leaves, code.variable, strict=True) if is_variable
        ]
        columns = {id(item): len(self.variables) + place for place, item in enumerate(parameters)}
        columns |= {id(item): place for place, item in enumerate(self.variables)}
        count = len(self.variables) + len(parameters)
        places = np.array([columns.get(id(leaf), count + place) for place, leaf in enumerate(leaves)], int)
        terms = [replace(item, leaves=places[item.leaves]) for item in split_into_terms(code)]
        self._structure = ModelStructure(terms, count, 0, len(expressions), numbers(leaves))
        self._model = self._structure.model

    def __len__(self) -> int:
        return self._structure.n_rows

    def as_call(self) -> TapeCall | None:
        """Return a call that gives a kernel the `values` above a zero, or None if they need Python."""
        whole = self._structure.whole_block(self._structure.n_variables, len(self))
        return None if self._model.has_calls else whole.values_call()

    def values(self, arguments: Floats) -> Floats:
        return self._model.values(np.ascontiguousarray(arguments))[:-1]

    def gradient(self, arguments: Floats, weights: Floats) -> Floats:
        """Return the gradient of the weighted sum. With no weight, even an infinite slope adds nothing."""
        slopes = self._model.jacobian(np.ascontiguousarray(arguments))
        slopes[weights[self._model.jacobian_sparsity.rows] == 0] = 0.0
        return self._model.jacobian_product.transposed.times(
            slopes, np.ascontiguousarray(weights), len(arguments)
        )
