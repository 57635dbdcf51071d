"""The results of a solve."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ...compile.blocks.link_duals import Multipliers, lagrangian_gradient
from ...compile.blocks.sensitivity import Factorisation, Motion
from ...errors import ModelError
from ...solvers import Iteration, Status
from ...solvers.arrays import Floats, Ints
from ...solvers.interface import SOLVED
from ..diagnosis.findings import Diagnosis
from ..diagnosis.incidence import Incidence
from ..diagnosis.relaxation import Budget
from ..store.components import members, reusable, shape_of
from ..store.scenarios import ScenarioComponent, Scenarios
from .covariance import inverse_reduced_hessian
from .derivatives import Differentiator, Weighted, key_of, pairs_of
from .lookup import Chosen, Results
from .outcome import ComponentIndex, ScenarioColumns, SolveOutcome, lookup
from .scenario_models import loaded

if TYPE_CHECKING:
    import pandas as pd

# For all the elastic solves of one request together. It is what a solve gets by default.
_ELASTIC_ITERATIONS = 3000

Compilation = Literal["full", "layout", "none"]


class Progress:
    """One iterate, as the callback of `ModelGraph.solve` sees it.

    Attributes:
        iteration: The number of iterations so far.
        phase: "reduced" (the feasible-path start), "interior", "restoration", "ipopt", "benders" or
            "schwarz".
        objective: The objective at this iterate.
        violation: The largest excess over a constraint or a bound.
        bound: A proved bound on the optimal objective, or None if the solver has none.
        seconds: The time since the solver began.
    """

    def __init__(
        self, components: ComponentIndex, iteration: Iteration, values: Callable[[], Floats]
    ) -> None:
        self._components, self._read = components, values
        if components.comm.size > 1:
            # This takes all the ranks, and a callback may ask for a value on one of them.
            _ = self._values
        self.iteration = iteration.number
        self.phase = iteration.phase
        self.objective = iteration.objective
        self.violation = iteration.violation
        self.bound = iteration.bound
        self.seconds = iteration.seconds

    def value(self, item: Any) -> Any:
        """Return the present value of a variable or an expression of the nodes, as `Solution.value` does."""
        return self._components.evaluate(item, self._values)

    @cached_property
    def _values(self) -> Floats:
        return self._read()


class Solution(Results):
    """The last iterate of a solve, as `ModelGraph.solve` returns it. Later edits and solves do not change it.

    Example:
        >>> import pyomo.environ as pyo
        >>> from graphopt import ModelGraph
        >>> graph = ModelGraph()
        >>> node = graph.add_node("plant")
        >>> node.x, node.demand = pyo.Var(), pyo.Param(mutable=True, initialize=3)
        >>> node.served = pyo.Constraint(expr=node.x == node.demand)
        >>> node.cost = pyo.Objective(expr=node.x**2)
        >>> solution = graph.solve()
        >>> print(solution.status, round(solution.value(node.x), 6), round(solution.dual(node.served), 6))
        optimal 3.0 6.0
        >>> round(solution.derivative(node.demand).value(node.x), 6)
        1.0
    """

    def __init__(
        self,
        components: ComponentIndex,
        outcome: SolveOutcome,
        message: str,
        compilation: Compilation,
        diagnosis: Diagnosis | None = None,
    ) -> None:
        super().__init__(components, outcome.values, outcome.multipliers)
        self._compiled = outcome.compiled
        self._findings = diagnosis
        self._last_differentiator: tuple[list[Any], Differentiator] | None = None
        log, comm = outcome.log, components.comm
        #: A string such as "optimal" or "infeasible".
        self.status: Status = outcome.status
        #: The objective's value, in the graph's own sense.
        self.objective: float = components.sign * outcome.objective + 0.0
        #: No feasible point has a better objective. None unless the solver proves such a bound.
        self.bound: float | None = None if outcome.bound is None else components.sign * outcome.bound
        #: The largest excess over a constraint.
        self.violation: float = outcome.violation
        #: The number of iterations, over all phases.
        self.iterations: int = outcome.iterations
        #: Why the solve failed, if it did.
        self.message: str = message
        #: A named tuple for each iterate.
        self.log: list[Iteration] = log
        #: "full" if expressions were read, "layout" if only the blocks were laid out anew, or "none".
        self.compilation = compilation
        #: This rank's seconds, by task.
        self.timings: dict[str, float] = outcome.timings
        #: This rank's collective calls, and the bytes that it gave to them.
        self.messages, self.message_bytes = comm.n_calls, comm.n_bytes
        #: How `SchurSolver` solved its last Newton system.
        self.method: str | None = next((entry.method for entry in reversed(log) if entry.method), None)
        #: The number of products with the Schur matrix, over all steps.
        self.krylov_iterations: int = sum(entry.krylov_iterations for entry in log)
        shares = [entry.compression for entry in log if entry.compression is not None]
        #: The mean share of the blocks that the clustering preconditioner left out, if it was used.
        self.compression: float | None = float(np.mean(shares)) if shares else None
        if comm.size > 1 and self.has_duals:
            # This takes all the ranks, and a script may ask for a link's dual on one of them.
            _ = self._multipliers

    def __repr__(self) -> str:
        return (
            f"Solution(status='{self.status}', objective={self.objective:.10g}, iterations={self.iterations})"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Keep the values and duals, but not what derivatives and a diagnosis need."""
        duals = partial(Multipliers, *self._multipliers) if self.has_duals else None
        state = vars(self) | {"_read_multipliers": duals, "_compiled": None, "_last_differentiator": None}
        state["_findings"] = None
        return {
            name: value for name, value in state.items() if name not in ("_factorisation", "_reduced_costs")
        }

    def load_scenario(self, scenarios: Scenarios, number: int | str, model: Any = None) -> Any:
        """Return a Pyomo model with the data and the values that one scenario had in this solve.

        Under MPI it is collective.

        Args:
            scenarios: A set that was part of the solve.
            number: The scenario's number in that set, or its label if that is a string.
            model: The model to load them into and return, such as the template. By default it is a new copy.

        Raises:
            ModelError: If there is no such scenario, or the model lacks one of its variables.
        """
        return loaded(self._components, self._values, scenarios, number, model)

    def violations_table(self) -> pd.DataFrame:
        """Return a table of the constraints, links and bounds that this point violates, the worst first.

        Under MPI it is collective.

        Returns:
            A pandas table. The columns `node`, `scenario`, `kind`, `name` and `index` name each limit. Then
            come its `side`, the `limit`, the point's `value`, and the `relative` distance between those two.

        Raises:
            ModelError: If the solver was not one of graphopt's own.
        """
        from .fault_tables import breaches_frame

        return breaches_frame(self._components, self._diagnosis.violations())

    def relaxations_table(self, *items: Any, max_iter: int = _ELASTIC_ITERATIONS) -> pd.DataFrame:
        """Find a few limits that make the model feasible if they are moved. Under MPI it is collective.

        They come from solves that minimise the limits' relative changes. In a nonconvex model these are
        local, so smaller changes may exist.

        Args:
            items: The only variables, constraints and links whose limits may move. By default any may, but
                equations and variables' bounds of zero move only if the others cannot help.
            max_iter: The most iterations, over all those solves.

        Returns:
            A table like that of `violations_table`. Each `limit` is to be moved to the `value` beside it.

        Raises:
            SolveError: If no such limits were found.
            ModelError: If the solver was not one of graphopt's own.
        """
        from .fault_tables import breaches_frame, chosen_quantities

        chosen = chosen_quantities(self._components, items) if items else None
        with self._components.comm.interruptible():
            return breaches_frame(self._components, self._diagnosis.relaxation(Budget(max_iter), chosen))

    def infeasible_scenarios(self, scenarios: Scenarios, *, max_iter: int = _ELASTIC_ITERATIONS) -> Ints:
        """Find the scenarios without which the model is feasible. Under MPI it is collective.

        They include all that no values of the nodes can serve. Of scenarios that ask for opposite things,
        they include one side.

        Args:
            scenarios: The set to report on.
            max_iter: The most iterations, over all the solves that it takes.

        Returns:
            The scenarios' numbers, in order.

        Raises:
            SolveError: If leaving out scenarios does not seem to help.
            ModelError: If the solver was not one of graphopt's own.
        """
        self._components.check_set(scenarios)
        with self._components.comm.interruptible():
            by_set = self._diagnosis.infeasible_scenarios(Budget(max_iter))
        return by_set.get(self._diagnosis.set_names[scenarios], np.empty(0, int))

    def incidence_table(self) -> pd.DataFrame:
        """Find the equations and variables that are over- or under-determined. Under MPI it is collective.

        This is the Dulmage-Mendelsohn partition, which goes only by which variables each equation reads.

        Returns:
            A pandas table that names each as `violations_table` does. Its column `part` is "over" or "under",
            and `fixed` marks the fixed variables that might be freed.

        Raises:
            ModelError: If the solver was not one of graphopt's own.
        """
        from .fault_tables import incidence_frame

        graph = self._diagnosis.graph
        return incidence_frame(self._components, graph.sources, Incidence(graph).marks())

    @property
    def _diagnosis(self) -> Diagnosis:
        if self._findings is None:
            raise ModelError("A diagnosis needs one of graphopt's own solvers, and is not pickled")
        return self._findings

    def reduced_cost(self, item: Any, scenarios: Chosen = None) -> Any:
        """Return d(objective)/dε, where ε is added to a variable's active bound or fixed value.

        The arguments and the shape of the result are as for `value`.

        Raises:
            ModelError: If the item is not a variable of this solve, if the solve reached no optimum, or if
                the solver was not one of graphopt's own.
        """
        return self._reduced_costs.value(item, scenarios)

    @cached_property
    def _reduced_costs(self) -> Results:
        """The gradient of the Lagrangian without the bounds' terms, which is what the bounds must balance."""
        compiled, (_, of_links) = self._factorisation.compiled, self._multipliers
        gradients = []
        for source, values, rows in zip(compiled.sources, self._values, self._multipliers.rows, strict=True):
            weights = np.where(source.is_objective[:, None], 1.0, rows)
            with np.errstate(all="ignore"):
                gradients.append(lagrangian_gradient(source.arrays, values, weights))
        for matrix, group, links in zip(gradients, compiled.groups, of_links, strict=False):
            matrix[group.linked] += links
        gradients[-1][:, 0] -= compiled.at_nodes(of_links)
        return _ByVariable(self._components, [self._components.sign * matrix for matrix in gradients], None)

    def derivative(self, *changes: Any) -> Derivative:
        """Return the rates at which the solution changes as some inputs do. Under MPI it is collective.

        An input is a mutable parameter, a fixed variable, or a set's data such as `days["demand"]`.

        Args:
            changes: Each is an input, whose members all rise at the rate 1, or a pair of an input and an
                array of rates.

        Returns:
            An object with the `objective`, `value`, `dual` and tables of a solution, which hold the rates.

        Raises:
            ModelError: If an input is not of those kinds, if the solve reached no optimum, or if the solver
                was not one of graphopt's own.
        """
        pairs = pairs_of([each if isinstance(each, tuple) else (each, 1.0) for each in changes])
        motion = self._differentiator([item for item, _ in pairs]).forward(
            [direction for _, direction in pairs]
        )
        return Derivative(self._components, motion)

    def gradient(
        self, inputs: Any, *, values: Weighted = (), duals: Weighted = (), objective: float | None = None
    ) -> Any:
        """Return the gradient of a weighted sum of results. It costs one linear solve, for any inputs.

        Under MPI it is collective.

        Args:
            inputs: An input, as for `derivative`, or a list of them.
            values: Pairs of a variable and its weights, which are shaped as `value` gives it.
            duals: The same for constraints and links.
            objective: The weight on the objective. By default it is 1 if there are no other weights, and
                otherwise 0.

        Returns:
            A float or an array in the shape of the input. A list of inputs gives a list.

        Raises:
            ModelError: As for `derivative`.
        """
        listed = inputs if isinstance(inputs, list) else [inputs]
        if objective is None:
            objective = 0.0 if values or duals else 1.0
        found = self._differentiator(list(map(reusable, listed))).reverse(values, duals, objective)
        shaped = [gradient if gradient.ndim else float(gradient) for gradient in found]
        return shaped if isinstance(inputs, list) else shaped[0]

    def covariance(self, variables: Any, *, variance: float) -> Any:
        """Return the covariance of variables that were fitted by least squares. Under MPI it is collective.

        It is 2 × variance × the inverse of the objective's reduced Hessian.

        Args:
            variables: A variable of a node, or a list of them.
            variance: The variance of each residual whose square is in the objective.

        Returns:
            A matrix with a row and a column for each member. A scalar variable gives a float.

        Raises:
            ModelError: If the data do not determine one of the variables, or if it is fixed or held by an
                active limit.
        """
        if not 0 <= variance < np.inf:
            raise ValueError(f"variance must be a finite number, zero or more, not {variance!r}")
        variables = reusable(variables)
        listed = variables if isinstance(variables, list | tuple) else [variables]
        if any(isinstance(item, ScenarioComponent) for item in listed):
            raise ModelError("A covariance is of the variables of nodes, not of scenarios")
        places = lookup(self._components.index, members(variables), "variable")
        matrix = 2 * variance * inverse_reduced_hessian(self._factorisation, places)
        return matrix if shape_of(variables) else float(matrix[0, 0])

    def _differentiator(self, inputs: list[Any]) -> Differentiator:
        keys = key_of(inputs)
        if self._last_differentiator is None or self._last_differentiator[0] != keys:
            self._last_differentiator = keys, Differentiator(self._components, self._factorisation, inputs)
        return self._last_differentiator[1]

    @cached_property
    def _factorisation(self) -> Factorisation:
        if self.status not in SOLVED:
            raise ModelError(f"Only an optimum has derivatives, and this solve ended as {self.status}")
        if self._compiled is None:
            raise ModelError(
                "Derivatives and reduced costs need one of graphopt's own solvers, and are not pickled"
            )
        compiled, analysis = self._compiled()
        return Factorisation(compiled, self._values, self._multipliers.rows, analysis)


class _ByVariable(Results):
    """These results have a number for each variable, such as its reduced cost, and none for expressions."""

    def value(self, item: Any, scenarios: Chosen = None) -> Any:
        """Return the numbers of some variables, as `Solution.value` does. Expressions are refused."""
        if not isinstance(item, ScenarioComponent):
            lookup(self._components.index, members(item := reusable(item)), "variable")
        return super().value(item, scenarios)

    def _of_expressions(self, name: str, columns: ScenarioColumns, values: Floats, numbers: Ints) -> Floats:
        raise ModelError(f"{name} is not a variable of the scenarios {columns.owner.name}")


class Derivative(_ByVariable):
    """What `Solution.derivative` returns. Its `objective`, `value` and `dual` are rates of change."""

    def __init__(self, components: ComponentIndex, motion: Motion) -> None:
        super().__init__(components, motion.values, lambda: motion.multipliers)
        self.objective: float = components.sign * motion.objective + 0.0
