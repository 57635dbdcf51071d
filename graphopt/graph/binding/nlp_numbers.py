"""States the numbers of a compiled template as expressions in its inputs."""

from typing import Any, NamedTuple

import numpy as np

from ...compile.blocks.compiled import CompiledGraph
from ...compile.reading.read import are_literal
from ...solvers.arrays import Ints, others


class NLPNumbers(NamedTuple):
    """What a change of the inputs may do to an NLP that is one block."""

    #: The template's variable or row behind each of the NLP's.
    variables: Ints
    rows: Ints
    #: Expressions, and their places in `RepeatedSolver.numbers`.
    expressions: list[Any]
    places: Ints
    #: The NLP stands for the template while none of these is negative.
    guards: list[Any]


def nlp_numbers(compiled: CompiledGraph) -> NLPNumbers:
    """The graph must be a set of one scenario."""
    source, (placed,) = compiled.sources[0], compiled.layout.placed
    variables, rows, items = placed.variables[:, 0], placed.rows[:, 0], source.variables
    frozen, guards = others(variables, len(items)).tolist(), []
    for place in frozen:
        item, value = items[place], float(source.arrays.lower[place, 0])
        if item.fixed:
            guards += _within(item, item.lower, item.upper)
        else:
            # Its bounds meet, but perhaps only for the present inputs.
            guards += [*_within(item.lower, value, value), *_within(item.upper, value, value)]
    data = [items[place] if items[place].fixed else None for place in frozen] + list(source.inputs.in_data)

    # A row that has no free variable has lost its bounds in the NLP.
    row_bounds = [source.inputs.row_bounds[row] for row in rows.tolist()]
    for row in others(placed.batch.model.jacobian_sparsity.rows, len(rows)).tolist():
        guards += _within(source.rows[rows[row]].body, *row_bounds[row])
        row_bounds[row] = None, None

    numbers = [
        *data,
        *(getattr(items[place], side) for side in ("lower", "upper") for place in variables.tolist()),
        *(pair[side] for side in range(2) for pair in row_bounds),
    ]
    places = np.flatnonzero(~are_literal(numbers))
    return NLPNumbers(variables, rows, [numbers[place] for place in places.tolist()], places, guards)


def _within(value: Any, lower: Any, upper: Any) -> list[Any]:
    return [
        high - low for low, high in ((lower, value), (value, upper)) if low is not None and high is not None
    ]
