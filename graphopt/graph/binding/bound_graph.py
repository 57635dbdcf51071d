"""Solves one graph again and again from arrays."""

import math
from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
import pyomo.environ as pyo
from numpy.typing import ArrayLike

from ...compile.reading.output_expressions import Formulas
from ...compile.reading.read import numbers
from ...errors import ModelError
from ...solvers import Status
from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ...solvers.interface import SOLVED
from ...solvers.nlp import Point
from ...solvers.schur import SerialSchurSolver
from ..results.solution import Solution
from ..solving.session import Session
from ..solving.solve import FAILURES, solve
from ..store.active_model import ActiveModel
from ..store.components import reusable
from ..store.graph_data import GraphData
from . import shortcut
from .nlp_numbers import nlp_numbers
from .pullback import Pullback, SolveUnits
from .shortcut import KERNEL, Shortcut
from .table import Table
from .template import FlatTemplate, shape_of_item


class BoundGraph:
    """A copy of a graph that is solved from arrays, by one thread at a time. `ModelGraph.bind` makes it.

    The first solve is an ordinary one. Each later one is a single call of compiled code, which allocates
    nothing and ends with the independent check. If that gives no minimum, an ordinary solve decides the
    status.

    Attributes:
        inputs: The inputs' values for `solve`, as one flat array. Write into it.
        guesses: Likewise, the starting values of the guessed variables for a cold start.
        outputs: The last solve's outputs as one flat array, which the next overwrites. NaN after a failure.
        state: All that a warm start needs. Copy it out and back to take turns between problems.
        message: Why the last solve failed, if it did.

    Example:
        >>> import pyomo.environ as pyo
        >>> from graphopt import ModelGraph
        >>> graph = ModelGraph()
        >>> node = graph.add_node("node")
        >>> node.aim, node.x = pyo.Param(mutable=True, initialize=0), pyo.Var(bounds=(0, 1))
        >>> node.cost = pyo.Objective(expr=(node.x - node.aim) ** 2)
        >>> nearest = graph.bind([node.aim], [node.x])
        >>> [round(float(nearest(aim)[0]), 6) for aim in (0.25, 3)]
        [0.25, 1.0]
    """

    def __init__(
        self,
        graph_data: GraphData,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        guesses: Sequence[Any],
        shift: Sequence[tuple[Any, int]],
        tol: float,
        max_iter: int,
    ) -> None:
        if not all(isinstance(items, list | tuple) for items in (inputs, outputs, guesses, shift)):
            raise ModelError("The inputs, the outputs, the guesses and the shift must each be a list")
        self._solver = SerialSchurSolver(tol=tol, max_iter=max_iter)
        inputs, outputs, guesses = (list(map(reusable, items)) for items in (inputs, outputs, guesses))
        self._input_shapes, self._output_shapes = (
            list(map(shape_of_item, items)) for items in (inputs, outputs)
        )
        template = FlatTemplate(graph_data)
        given, read, guessed = template.inputs(inputs), template.outputs(outputs), template.scalars(guesses)
        if wrong := [part for part in guessed if getattr(part, "ctype", None) is not pyo.Var or part.fixed]:
            raise ModelError(f"A guess must be for a free variable, which {wrong[0]} is not")
        self._formulas, arguments = _output_formulas(read, given, template.sign())
        targets, origins = _shifted(template, shift)
        groups = {
            "input": given,
            "guess": guessed,
            "argument": arguments,
            "target": targets,
            "origin": origins,
        }
        self._named = {prefix: template.named(prefix, scalars) for prefix, scalars in groups.items()}
        self._scenarios = template.scenarios()
        self._prepare(numbers(given), np.nan_to_num(numbers([part.value for part in guessed])))

    def _prepare(self, inputs: Floats, guesses: Floats) -> None:
        """Make all that a copy must not share."""
        self._session, self._graph_data = Session(), GraphData()
        self._entry = self._graph_data.scenarios["entry"] = self._scenarios.resized(1)
        self._entry.set_data(self._data(np.nan_to_num(inputs), guesses))
        (group,) = self._session.read(ActiveModel(self._graph_data), Communicator()).groups
        found = {prefix: named.found_in(group.model) for prefix, named in self._named.items()}
        table = self._table = Table(group.source, found["input"], found["guess"])
        table.shift(found["target"], found["origin"])
        table.set_outputs(self._formulas, found["argument"])
        table.inputs[:], table.guesses[:] = inputs, guesses
        self.inputs, self.guesses, self.state = table.inputs, table.guesses, table.state
        self.outputs, self.message = table.output_evaluator.results, ""
        self.outputs[:] = np.nan
        self._shortcut: Shortcut | None = None
        #: That of the NLP for which the shortcut was made.
        self._layout: object = None
        self._pullback = Pullback(self._entry, self._named["input"], table)
        self._units: SolveUnits | None = None
        #: The last solve, if it was an ordinary one.
        self._solution: Solution | None = None

    def __getstate__(self) -> dict[str, Any]:
        lasting = (
            "_solver",
            "_input_shapes",
            "_output_shapes",
            "_formulas",
            "_named",
            "_scenarios",
            "inputs",
            "guesses",
        )
        return {name: vars(self)[name] for name in lasting}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare(self.inputs, self.guesses)

    @property
    def iterations(self) -> int:
        """The number of iterations in the last solve."""
        if self._solution is not None:
            return self._solution.iterations
        return self._shortcut.solver.iterations if self._shortcut else 0

    def __call__(self, *inputs: ArrayLike, warm_start: bool = True) -> tuple[Floats, ...]:
        """Solve for an array of each input's shape, and return a new array for each output.

        Args:
            inputs: The values of the inputs, in the order that `bind` was given them.
            warm_start: As for `solve`.

        Raises:
            ModelError: If the inputs have other shapes, or one is NaN.
            SolveError: If the solve fails.
        """
        if len(inputs) != len(self._input_shapes):
            raise ModelError(f"The graph has {len(self._input_shapes)} inputs, and {len(inputs)} were given")
        for place, (part, given) in enumerate(
            zip(_parts(self.inputs, self._input_shapes), inputs, strict=True)
        ):
            if np.shape(given) != part.shape:
                raise ModelError(f"Input {place} has the shape {np.shape(given)}, and needs {part.shape}")
            part[...] = given
        if (status := self.solve(warm_start)) not in SOLVED:
            raise FAILURES[status][0](self.message, self._solution)
        return tuple(_parts(self.outputs.copy(), self._output_shapes))

    def solve(self, warm_start: bool = True) -> Status:
        """Solve for the present `inputs`, fill in the `outputs`, and return the status.

        Args:
            warm_start: Start from the `state`, if the last solve has left one. A cold start begins with
                the values that the graph's variables had when it was bound, and with the `guesses`.

        Raises:
            ModelError: If an input is NaN, or a guess is not finite. A failed solve raises nothing.
        """
        if self._shortcut is not None:
            return (
                Status.OPTIMAL if self._takes_shortcut(self._shortcut, warm_start) else self._solve_in_full()
            )
        status = self._solve_in_full()
        # So the first answer is the same to the last bit as any later one for the same inputs.
        if self._shortcut is not None:
            self._takes_shortcut(self._shortcut, False)
        return status

    def _takes_shortcut(self, way: Shortcut, is_warm: bool) -> bool:
        way.is_warm = is_warm
        if (outcome := KERNEL.run(way.address)) == shortcut.DECLINED:
            return False
        self._solution, self.message, self._units = None, "", self._units_of_shortcut
        if outcome == shortcut.SOLVED_SLOWLY and way.solver.is_strained():
            # The next solve may be easier, so it gets the fast pivots again.
            way.renew()
        return True

    def _data(self, inputs: Floats, guesses: Floats) -> dict[str, Floats]:
        return self._named["input"].data(inputs[None]) | self._named["guess"].data(guesses[None])

    def _solve_in_full(self) -> Status:
        # No warm start is made from a state that has NaN.
        self._table.reduced_gradient[:] = self.outputs[:] = np.nan
        if np.isnan(self.inputs).any() or not np.isfinite(self.guesses).all():
            raise ModelError("An input of the bound graph is NaN, or a guess is not finite")
        self._entry.set_data(self._data(self.inputs, self.guesses))
        solution = self._solved(self._solver)
        if solution.status in (Status.FAILED, Status.ACCEPTABLE) and self._solver.tol < SerialSchurSolver.tol:
            # A set with no interior may stall a solve just short of a tight tolerance.
            lenient = copy(self._solver)
            lenient.tol = SerialSchurSolver.tol
            solution = again if (again := self._solved(lenient)).status is Status.OPTIMAL else solution
        self._solution, self.message = solution, solution.message.replace(" of node entry[0]", "")
        if solution.status in SOLVED:
            self._take_over(solution)
        return solution.status

    def _solved(self, solver: SerialSchurSolver) -> Solution:
        self._entry.remember([], Communicator())
        return solve(self._graph_data, self._session, solver, False, None, False, False)

    @np.errstate(all="ignore")
    def _take_over(self, solution: Solution) -> None:
        """Fill in the table from an ordinary solve, and let the shortcut go on from there."""
        table, compiled, multipliers = self._table, self._session.compiled, solution._multipliers.rows
        assert compiled is not None
        table.values[:], table.multipliers[:] = solution._values[0][:, 0], multipliers[0][:, 0]
        table.output_evaluator.run()
        self._units = SolveUnits.of(compiled)
        if (
            solution.status is not Status.OPTIMAL
            or not len(compiled.nlp.lower)
            or not shortcut.kernels_are_ready()
        ):
            return
        point, y = (
            Point(compiled.nlp, compiled.solver_values(solution._values)),
            compiled.solver_multipliers(multipliers),
        )
        table.reduced_gradient[:] = compiled.values(
            point.gradient + point.jacobian_transpose(y), change=True
        )[0][:, 0]
        if self._shortcut is None or self._layout is not compiled.layout:
            self._shortcut, self._layout = Shortcut(nlp_numbers(compiled), table), compiled.layout
        self._shortcut.take_over(compiled, self._solver, point.x)
        self._units_of_shortcut = self._units


def _output_formulas(outputs: list[Any], inputs: list[Any], sign: float) -> tuple[Formulas, list[Any]]:
    """Also returns their arguments, among which a constraint stands for its multiplier."""
    rows = [item for item in outputs if getattr(item, "ctype", None) is pyo.Constraint]
    multipliers = pyo.Param(range(len(rows)), mutable=True, initialize=0.0)
    multipliers.construct()
    duals = {
        id(row): 0.0 - sign * multiplier for row, multiplier in zip(rows, multipliers.values(), strict=True)
    }
    formulas = Formulas([duals.get(id(item), item) for item in outputs], [*inputs, *multipliers.values()])
    return formulas, [*formulas.variables, *inputs, *rows]


def _shifted(template: FlatTemplate, shift: Sequence[tuple[Any, int]]) -> tuple[list[Any], list[Any]]:
    """The scalars that a warm start takes from others, and those others."""
    targets, origins = [], []
    for pair in shift:
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], int) and pair[1] > 0):
            raise ModelError(
                "The shift must be a list of pairs: a component, and a positive number of places"
            )
        scalars = template.scalars([reusable(pair[0])])
        if {getattr(part, "ctype", None) for part in scalars} not in (set(), {pyo.Var}, {pyo.Constraint}):
            raise ModelError("What is shifted must be variables, or else constraints")
        targets += scalars[: -pair[1]]
        origins += scalars[pair[1] :]
    return targets, origins


def _parts(vector: Floats, shapes: list[tuple[int, ...]]) -> list[Floats]:
    """Views of a flat array's consecutive parts."""
    parts, start = [], 0
    for shape in shapes:
        parts.append(vector[start : (start := start + math.prod(shape))].reshape(shape))
    return parts
