"""The graph of nodes and links. Each method hands its work to the module for it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, ValuesView
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pyomo.environ as pyo
from numpy.typing import ArrayLike

from ..compile.callbacks.nlp_nodes import model_of
from ..errors import ModelError
from ..solvers.process import paused_collection
from ..solvers.pynumero import FlatNLP
from ..solvers.start import starting_point
from .regroup import regrouping, splitting
from .regroup.partitioning import IMBALANCE
from .regroup.topology import Topology
from .results.names import ModelNames
from .results.solution import Progress, Solution
from .solving import pyomo_solvers
from .solving.session import Session
from .solving.solve import compile_graph, ranks_of, solve
from .store import editing, flatten, link_sums
from .store.components import paired
from .store.copying import Copier
from .store.graph_data import GraphData
from .store.queries import Queries
from .store.removal import Removal
from .store.scenarios import Scenarios
from .store.summary import Summary

if TYPE_CHECKING:
    import networkx as nx
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from .binding.bound_graph import BoundGraph


class ModelGraph(Queries):
    """A graph of nodes and links, which is solved as one optimisation problem.

    Each node is a Pyomo block with its own variables, constraints and objective. A link is a constraint on
    the variables of several nodes. The graph's objective is the sum of the nodes', unless one is set.

    Example:
        >>> import pyomo.environ as pyo
        >>> graph = ModelGraph()
        >>> left, right = graph.add_node("left"), graph.add_node("right")
        >>> left.x, right.x = pyo.Var(), pyo.Var()
        >>> left.cost = pyo.Objective(expr=left.x**2)
        >>> right.cost = pyo.Objective(expr=2 * right.x**2)
        >>> demand = graph.link(left.x + right.x == 3)
        >>> solution = graph.solve()
        >>> round(solution.value(left.x), 6), round(solution.dual(demand), 6)
        (2.0, 4.0)
    """

    def __init__(self) -> None:
        self._graph_data, self._session, self._copier = GraphData(), Session(), Copier()

    @classmethod
    def from_model(
        cls,
        model: Any,
        parts: int | Callable[[Any], Any] | None = None,
        *,
        depth: int = 1,
        imbalance: float = IMBALANCE,
    ) -> Self:
        """Split a Pyomo model into nodes that refer to its variables and constraints. It is left as it is.

        Args:
            model: A `ConcreteModel`, or one block of it.
            parts: By default each block makes a node. Otherwise give a number of balanced parts, or a
                function from a variable to its label.
            depth: How deep in the model the blocks that make nodes are.
            imbalance: By what share a balanced part may exceed the mean size.

        Returns:
            A graph that shares the model's components, so its solves load their values into the model.

        Raises:
            ModelError: If the model is abstract or has no variables, or if `parts` is not valid.

        Example:
            >>> model = pyo.ConcreteModel()
            >>> model.x = pyo.Var(range(4))
            >>> model.total = pyo.Constraint(expr=sum(model.x.values()) == 8)
            >>> ModelGraph.from_model(model, lambda variable: variable.index() // 2)
            ModelGraph(2 nodes, 1 links)
        """
        with paused_collection:
            return cls._of(splitting.split(model, parts, depth, imbalance))

    def __repr__(self) -> str:
        subgraphs = f", {self.num_subgraphs} subgraphs" if self._graph_data.subgraphs else ""
        return f"ModelGraph({self.num_nodes} nodes, {self.num_links} links{subgraphs})"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def summary(self) -> Summary:
        """Return the hierarchy with its sizes, as a table for `print` or for a notebook."""
        return Summary(self._graph_data)

    @property
    def nodes(self) -> Mapping[str, Any]:
        """The local nodes, by name."""
        return MappingProxyType(self._graph_data.nodes)

    @property
    def scenarios(self) -> Mapping[str, Scenarios]:
        """The local sets of scenarios, by name."""
        return MappingProxyType(self._graph_data.scenarios)

    @property
    def subgraphs(self) -> Mapping[str, Self]:
        """The graphs directly below this one, by name."""
        return {name: self._of(graph_data) for name, graph_data in self._graph_data.subgraphs.items()}

    @property
    def links(self) -> list[Any]:
        """The local links, as Pyomo constraints."""
        return self.local_links

    @property
    def objective(self) -> Any:
        """The Pyomo objective that `set_objective` made, or None."""
        return self._graph_data.objective

    def __getstate__(self) -> dict[str, Any]:
        return {"_graph_data": self._graph_data}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._graph_data, self._session, self._copier = state["_graph_data"], Session(), Copier()

    __iter__ = None

    def __getitem__(self, name: str) -> Any:
        """Return the node, indexed nodes, named link, scenario set or subgraph that has this name.

        The name "a.b" stands for b of the subgraph a. An unknown name raises `KeyError`.
        """
        found = self._graph_data.find(name) if isinstance(name, str) else None
        if found is None:
            raise KeyError(f"The graph has nothing named {name!r}")
        return self._of(found) if isinstance(found, GraphData) else found

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._graph_data.find(name) is not None

    def node_of(self, component: Any) -> Any:
        """Return the node that a variable, a constraint or an objective is on, or None if there is none."""
        place = self._graph_data.place_of(component)
        return None if place is None else place.node

    def add_node(self, name: str, model: Any = None) -> Any:
        """Add a node, and return it as a Pyomo block to declare components on.

        Args:
            name: A name that nothing else in this graph has.
            model: A `ConcreteModel` that becomes the node. By default the node is empty.

        Raises:
            ModelError: If the name is taken, or the model cannot be a node.
        """
        return editing.add_node(self._graph_data, name, model)

    def add_nlp(self, name: str, nlp: Any) -> Any:
        """Add a PyNumero `NLP` as a node. Solves call the NLP for its functions and derivatives.

        Args:
            name: A name that nothing else in this graph has.
            nlp: The NLP. Its bounds and starting values are read once, by this call.

        Returns:
            The node. It has the NLP's `variables` and `constraints`, indexed by their names if the NLP gives
            any, and its `objective`. `primals[i]` is variable number i.

        Raises:
            ModelError: If the name is taken, or the NLP cannot be evaluated at its starting values.
        """
        editing.check_name(self._graph_data, name)
        return editing.add_node(self._graph_data, name, model_of(name, nlp))

    def add_nodes(self, name: str, *index_sets: Any, rule: Callable[..., Any] | None = None) -> Any:
        """Add an indexed Pyomo block, each member of which is a node, and return it.

        Args:
            name: A name that nothing else in this graph has.
            index_sets: The sets that index the nodes, as for `pyo.Block`.
            rule: `rule(node, *index)` fills a node, or returns a model to fill it with.

        Raises:
            ModelError: If the name is taken, or there are no index sets.
        """
        return editing.add_nodes(self._graph_data, name, index_sets, rule)

    def add_subgraph(self, name: str, graph: ModelGraph | None = None) -> ModelGraph:
        """Add a subgraph, and return it.

        Args:
            name: A name that nothing else in this graph has.
            graph: A graph that has no parent yet. By default the subgraph is empty.

        Raises:
            ModelError: If the name is taken, or the graph cannot be a subgraph of this one.
        """
        graph = ModelGraph() if graph is None else graph
        if not isinstance(graph, ModelGraph):
            raise ModelError(f"The subgraph {name} needs a ModelGraph, not {type(graph).__name__}")
        editing.add_subgraph(self._graph_data, name, graph._graph_data, graph)
        return graph

    def add_scenarios(
        self,
        name: str,
        template: Any,
        data: Mapping[str, ArrayLike] | None = None,
        links: Mapping[str, Any] | None = None,
        weights: ArrayLike | None = None,
        count: int | None = None,
        parents: ArrayLike | None = None,
        *,
        copy: bool = True,
    ) -> Scenarios:
        """Add many alike nodes that cost no Python object each.

        Args:
            name: A name that nothing else in this graph has.
            template: A Pyomo model, taken as it stands now, or a function that builds scenario number i.
            data: By component name, a row for each scenario: the values of a mutable `Param` or a fixed
                `Var`, or the initial value of a free `Var`.
            links: By name, variables of the template, each with the node's variable that it equals, or with
                a variable of earlier scenarios, such as `days["level"]`.
            weights: The factor on each scenario's objective, or one number for all. The default is 1.
            count: The number of scenarios, if neither data nor weights show it.
            parents: With links to earlier scenarios: the number of each new scenario's parent among those.
            copy: False hands the template over, and saves the time of copying it. Do not edit it afterwards.

        Returns:
            The set of scenarios. `scenarios["x"]` stands for the component x of all of them.

        Raises:
            ModelError: If the data or the links do not fit the template.

        Example:
            >>> graph, day = ModelGraph(), pyo.ConcreteModel()
            >>> plant = graph.add_node("plant")
            >>> plant.size = pyo.Var()
            >>> day.size, day.demand = pyo.Var(), pyo.Param(mutable=True, initialize=0)
            >>> day.cost = pyo.Objective(expr=(day.size - day.demand) ** 2)
            >>> days = graph.add_scenarios("day", day, {"demand": [1, 2, 6]}, {"size": plant.size})
            >>> graph.solve().value(days["cost"]).round(6).tolist()
            [4.0, 1.0, 9.0]
        """
        editing.check_name(self._graph_data, name)
        data, links = {} if data is None else data, {} if links is None else links
        root = self._graph_data.root
        scenarios = Scenarios(
            name, template, data, links, weights, count, parents, root, copies_template=copy
        )
        editing.add_scenarios(self._graph_data, scenarios)
        return scenarios

    def link(self, relations: Any, name: str | None = None) -> Any:
        """Add a constraint on the variables of nodes at any depth below this graph.

        Args:
            relations: A Pyomo relation such as `a.x == b.x`, or an iterable or a dictionary of them.
            name: With a name, the links form one Pyomo constraint, `graph[name]`, indexed by position or key.

        Returns:
            The link, as a Pyomo constraint. An iterable gives a list, and a dictionary gives a dictionary.

        Raises:
            ModelError: If something is not a relation, or the name is taken.
        """
        return editing.link(self._graph_data, relations, name)

    def link_sums(
        self, name: str, terms: Iterable[Any], *, lower: Any = None, upper: Any = None, equals: Any = None
    ) -> dict[Any, Any]:
        """Add many links that are sums of a few formulas, such as a network's balances.

        It is several times as fast as `link`, both to build and to compile.

        Args:
            name: A name that nothing else in this graph has. The links are then `graph[name]`.
            terms: Each is `(keys, formula, column, ...)`. For each i, it adds `formula(column[i], ...)` to
                the link `keys[i]`. A column holds variables, or else numbers and mutable parameters.
            lower: The lower bound of every sum, or a dictionary of them by key.
            upper: The upper bound, in the same form.
            equals: The value that the sums must have, in place of `lower` and `upper`.

        Returns:
            A dictionary of the links, by key.

        Raises:
            ModelError: If the name is taken, or a term or a bound is not valid.

        Example:
            >>> graph = ModelGraph()
            >>> units = graph.add_nodes("unit", range(3))
            >>> for unit in units.values():
            ...     unit.output = pyo.Var()
            >>> term = ["north", "north", "south"], lambda x, k: k * x, units[:].output, [2, 3, 4]
            >>> links = graph.link_sums("supply", [term], equals={"north": 5, "south": 4})
            >>> print(links["north"].body)
            2*unit[0].output + 3*unit[1].output
        """
        with paused_collection:
            return link_sums.link_sums(self._graph_data, name, terms, lower, upper, equals)

    def link_equal(self, first: Any, second: Any, name: str | None = None) -> list[Any]:
        """Link two variables member by member.

        Args:
            first: A variable, indexed or not, or a list or a dictionary of variables.
            second: As many other variables. They are paired by index if both sides have the same indices, and
                otherwise in order.
            name: As for `link`.

        Returns:
            The list of links. Each one's body is first − second, which sets the sign of its dual.

        Raises:
            ModelError: If the two sides do not fit each other.
        """
        pairs = paired(first, second, "link_equal")
        return list(self.link((left - right == 0 for left, right in pairs), name))

    def set_objective(self, expr: Any, sense: Any = pyo.minimize) -> None:
        """Replace the sum of the objectives below this graph.

        Args:
            expr: A Pyomo expression in the nodes' variables. None brings the sum back.
            sense: `pyo.minimize` or `pyo.maximize`.

        Raises:
            ModelError: If the expression is not a scalar, or reads a variable that is not in this graph.
        """
        editing.set_objective(self._graph_data, expr, sense)

    def remove(self, *items: Any) -> list[Any]:
        """Remove nodes, links, scenario sets or subgraphs, at any depth.

        Args:
            items: The things to remove, or their names, or collections of those.

        Returns:
            The links that went too, because they tied a removed node to at most one node that stays.

        Raises:
            ModelError: If an item is not in the graph, or if something that stays still needs it. The graph
                is then left as it was.
        """
        removal = Removal(self._graph_data, self._resolved(items))
        removal.apply()
        return removal.followers

    def _resolved(self, item: Any) -> list[Any]:
        """Flatten nested collections, look up names, and put a subgraph's `GraphData` in its place."""
        if isinstance(item, dict):
            item = item.values()
        if isinstance(item, list | tuple | set | Iterator | ValuesView):
            return [each for part in item for each in self._resolved(part)]
        if isinstance(item, str):
            if item not in self:
                raise ModelError(f"The graph has nothing named {item}")
            item = self[item]
        return [item._graph_data if isinstance(item, ModelGraph) else item]

    def deactivate(self) -> None:
        """Deactivate every node and scenario set, as is done to leave a subgraph out."""
        for item in self.all_nodes + self.all_scenario_sets:
            item.deactivate()

    def activate(self) -> None:
        """Activate every node and scenario set, which undoes `deactivate`."""
        for item in self.all_nodes + self.all_scenario_sets:
            item.activate()

    def copy(self) -> Self:
        """Return an independent graph with the same names. Its `twin_of` finds the copy of a component."""
        copier = Copier()
        graph = self._of(copier(self._graph_data))
        graph._copier = copier
        return graph

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.copy()

    def twin_of(self, item: Any) -> Any:
        """Find the counterpart, in a graph that `copy` has made, of something in the original.

        Args:
            item: A component, a node, a link, a scenario set or a subgraph, or a list of those.

        Raises:
            ModelError: If the item is not part of the graph that was copied.
        """
        if isinstance(item, ModelGraph):
            return self._of(self._copier.find(item._graph_data))
        return self._copier.find(item)

    def topology(self) -> Topology[Self]:
        """Return a record of which links touch which nodes, as the graph stands now."""
        with paused_collection:
            return Topology(self._graph_data, self._of)

    def to_networkx(self, view: Literal["bipartite", "clique", "hypergraph"] = "bipartite") -> nx.Graph[Any]:
        """Return the `topology` as a NetworkX graph.

        A node's vertex is its qualified name, and has the node as its attribute `item`.

        Args:
            view: How links are shown. See the methods of `Topology` that have these names.
        """
        if view not in ("bipartite", "clique", "hypergraph"):
            raise ModelError(f'The view must be "bipartite", "clique" or "hypergraph", not {view!r}')
        found: nx.Graph[Any] = getattr(self.topology(), view)()
        return found

    def induced(self, nodes: Any) -> ModelGraph:
        """Return a graph that shares one node or several with this one, and the links among them."""
        return self.topology().induced(nodes)

    def partition(self, parts: Any, *, imbalance: float = IMBALANCE) -> Self:
        """Return a graph that shares this one's nodes and links, and has a subgraph for each part.

        Args:
            parts: A number of balanced parts. Or the nodes' labels, as a dictionary, a function of a node, or
                a list in the order of `all_nodes`. Or a list of nodes for each part.
            imbalance: By what share a balanced part may exceed the mean size.

        Raises:
            ModelError: If a node is in no part, or in two.

        Example:
            >>> graph = ModelGraph()
            >>> hours = graph.add_nodes("hour", range(48))
            >>> days = graph.partition(lambda node: f"day{node.index() // 24}")
            >>> list(days.subgraphs), days["day1"].num_nodes
            (['day0', 'day1'], 24)
        """
        topology = self.topology()
        with paused_collection:
            labels = regrouping.node_labels(topology, parts, imbalance)
            return self._of(regrouping.partitioned(self._graph_data, topology, labels))

    def aggregate(self, depth: int = 0) -> Self:
        """Return a graph of fewer, larger nodes, which shares all its components with this one.

        Args:
            depth: Each subgraph at this depth becomes a node. With 0 the whole graph becomes one.
        """
        return self._of(regrouping.aggregated(self._graph_data, depth))

    def flatten(self, copy: bool = False) -> Any:
        """Return the graph as one `ConcreteModel`, for any Pyomo solver or tool.

        Args:
            copy: Make an independent model. By default it is a view that shares the nodes' variables.
        """
        return flatten.FlatCopy(self._graph_data).model if copy else flatten.view(self._graph_data)

    def write(self, path: str | PathLike[str]) -> None:
        """Export the flattened graph to a file, with readable names.

        Args:
            path: The file. Its ending sets the format: .nl, .lp or .mps.

        Raises:
            ModelError: If the ending is another, or the format cannot hold the model.
        """
        pyomo_solvers.write(self.flatten(), Path(path))

    def to_nlp(self) -> FlatNLP:
        """Return the graph as a PyNumero `ExtendedNLP` to minimise, with the model's names.

        Fixed variables are left out. Variables that links make equal become one, under the name of the first.
        """
        compiled = compile_graph(self._graph_data)
        with np.errstate(all="ignore"):
            return FlatNLP(compiled.nlp, starting_point(compiled.nlp), names=ModelNames(compiled))

    def draw(
        self, path: str | PathLike[str] | None = None, *, color: Any = None, ax: Axes | None = None
    ) -> Figure:
        """Draw the nodes and links, and return the Matplotlib figure.

        Args:
            path: A file to save the picture in. Its ending sets the format.
            color: Parts to colour by, in any form that `partition` takes. By default these are the subgraphs.
            ax: Axes to draw on. By default there is a new figure.
        """
        from .drawing import draw_layout

        graph = self if color is None else self.partition(color)
        return draw_layout(graph._graph_data, graph.topology(), path, ax)

    def draw_kkt(
        self, path: str | PathLike[str] | None = None, *, color: Any = None, ax: Axes | None = None
    ) -> Figure:
        """Draw the sparsity of the KKT matrix, with a block for each node.

        The arguments and the result are as for `draw`.
        """
        from .drawing import draw_kkt

        return draw_kkt((self if color is None else self.partition(color))._graph_data, path, ax)

    def solve(
        self,
        solver: Any = None,
        *,
        check: bool = True,
        callback: Callable[[Progress], bool | None] | None = None,
        verbose: bool = False,
        warm_start: bool = True,
    ) -> Solution:
        """Solve, and load the values into the nodes' variables. A subgraph leaves out the links above it.

        Args:
            solver: One from `graphopt.solvers`, or a Pyomo solver or its name. By default `SchurSolver()`, or
                `HighsSolver()` if there are integer variables.
            check: Raise a `SolveError` if the solve fails. Otherwise the solution's status says so.
            callback: Called with each iterate. If it returns True, the solve stops there.
            verbose: Print a line for each iterate, and where the time went.
            warm_start: Start from the last solution's duals too, if the variables still have its values.

        Returns:
            The values, duals and status, which later edits and solves leave alone.

        Raises:
            ModelError: If the graph is not valid, or not of a kind that the solver takes.
            SolveError: If the solve fails and `check` is true. Its subclass tells the cause.
        """
        with ranks_of(solver).interruptible():
            return solve(self._graph_data, self._session, solver, check, callback, verbose, warm_start)

    def bind(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        *,
        guesses: Sequence[Any] = (),
        shift: Sequence[tuple[Any, int]] = (),
        tol: float = 1e-8,
        max_iter: int = 3000,
    ) -> BoundGraph:
        """Return a copy of the graph as it stands now, which is solved from arrays with next to no overhead.

        Args:
            inputs: Mutable parameters, fixed variables or scenarios' data, or lists of them.
            outputs: Variables, expressions and objectives give values. Constraints and links give duals.
            guesses: Variables whose starting values may change from one cold start to the next.
            shift: Pairs of some variables or constraints and a number k. In a warm start, each member takes
                the last solution of the member k places later, as a receding horizon needs.
            tol: The tolerance of each solve, as for `SchurSolver`.
            max_iter: The most iterations of each solve.

        Raises:
            ModelError: If an input or an output is not of those kinds, or is not part of the graph.
        """
        from .binding.bound_graph import BoundGraph

        return BoundGraph(self._graph_data, inputs, outputs, guesses, shift, tol, max_iter)
