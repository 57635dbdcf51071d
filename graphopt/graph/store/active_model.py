"""What counts in a graph as it stands: its active rows, and the objectives that nothing replaces."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyomo.environ as pyo

from ...compile.reading.contents import Contents, Holder
from ...compile.reading.read import SCALING_SUFFIX, relation_of
from ...errors import ModelError
from .components import variables_in, variables_of
from .graph_data import GraphData, inner_links, members_of
from .origins import all_origins, check_members, follow_origins
from .scenarios import Scenarios
from .totals import SetUse


class ActiveModel:
    """This lists what a solve sees: the nodes, and the links, scenario sets and objectives that count."""

    def __init__(self, graph_data: GraphData) -> None:
        self.graph_data = graph_data
        follow_origins(graph_data)
        for _, each in graph_data.walk():
            check_members(each)
        for origin in (origins := all_origins(graph_data)):
            origin.update()
        nodes = graph_data.all_nodes()
        self.names, self.nodes = list(nodes), list(nodes.values())
        self.contents = list(map(Contents, self.nodes))
        self.links = [link for link in graph_data.all_links() if link.active]
        self.sets = {name: item for name, item in graph_data.all_scenarios().items() if item.active}
        #: The objectives that were set on the graph and its subgraphs, which may span nodes.
        self.objectives: list[Any] = []
        self.parameters = [item for node in self.contents for item in node.parameters]
        self.suffixes = [item for node in self.contents for item in node.suffixes]
        self.others = [item for node in self.contents for item in node.others]
        self._overriding = graph_data.overriding()
        for origin in origins:
            origin.amend(self)
        self._replace_objectives()
        #: What the solve needs of each set, by its name.
        self.uses = dict.fromkeys(self.sets, SetUse())
        #: A set with totals or with descendants has a node of its own, after the graph's.
        self.node_of_set: dict[Scenarios, int] = {}
        self._join_sets()
        self._leave_out_inactive_nodes()

    @property
    def is_scaled(self) -> bool:
        """Whether any node has a suffix of scaling factors."""
        return any(suffix.local_name == SCALING_SUFFIX for suffix in self.suffixes)

    def leave_out(self, items: Iterable[Any]) -> None:
        """Take some variables, constraints, links or objectives out of the solve."""
        if ids := set(map(id, items)):
            lists = [self.links, self.objectives]
            lists += [
                part for node in self.contents for part in (node.variables, node.constraints, node.objectives)
            ]
            for listed in lists:
                if not ids.isdisjoint(map(id, listed)):
                    listed[:] = [item for item in listed if id(item) not in ids]

    def _replace_objectives(self) -> None:
        """Put each objective from `set_objective` in the place of those of the nodes below it."""
        if self.graph_data.objective is not None:
            self.objectives.clear()
            for node in self.contents:
                node.objectives.clear()
        else:
            nodes = (node for graph in self._overriding for node in graph.all_nodes().values())
            self.leave_out(item for node in nodes for item in Contents(node).objectives)
        self.objectives += [graph.objective for graph in self._overriding]

    def _join_sets(self) -> None:
        """Add the nodes that hold the totals in use, and the variables that the stages of a tree share."""
        parents = [item.parent for item in self.sets.values()]
        for name, parent in zip(self.sets, parents, strict=True):
            if parent is not None and parent not in self.sets.values():
                raise ModelError(f"The scenarios {name} descend from {parent.name}, which this solve lacks")
        all_sets = self.graph_data.all_scenarios()
        totals = [total for item in all_sets.values() for total in item.totals.by_name.values()]
        read = self._totals_read({id(total.variable) for total in totals}) if totals else set()
        for name, scenarios in all_sets.items():
            used = tuple(
                total
                for total in scenarios.totals.by_name.values()
                if id(total.variable) in read or total.variable.fixed or total.variable.bounds != (None, None)
            )
            if not used and scenarios not in parents:
                continue
            block = scenarios.totals.block
            if scenarios.active:
                block.activate()
            else:
                block.deactivate()
            contents = Contents(block)
            contents.variables = [total.variable for total in used]
            contents.constraints = [total.row for total in used if scenarios.active]
            self.node_of_set[scenarios] = len(self.nodes)
            self.names.append(name)
            self.nodes.append(block)
            self.contents.append(contents)
            if scenarios.active:
                self.uses[name] = SetUse(used, not self._is_restated(scenarios))

    def _totals_read(self, totals: set[int]) -> set[int]:
        """Return those of some totals' variables that a row reads. Both sets hold `id`s.

        A total belongs to no plain node. So a node's rows that read one are moved among the links and the
        graph's objectives.
        """
        for node in self.contents:
            for rows, shared in (node.constraints, self.links), (node.objectives, self.objectives):
                if totals.isdisjoint(map(id, variables_in(*map(relation_of, rows)))):
                    continue
                moved = {id(row): row for row in rows if not totals.isdisjoint(map(id, variables_of(row)))}
                rows[:] = [row for row in rows if id(row) not in moved]
                shared += moved.values()
        return totals.intersection(
            id(item) for row in self.links + self.objectives for item in variables_of(row)
        )

    def _is_restated(self, scenarios: Scenarios) -> bool:
        """Return whether an objective that replaces the set's own reads a total of the set."""
        return any(
            scenarios.totals.find(variable)
            for graph in self._overriding
            if scenarios in graph.all_scenarios().values()
            for variable in variables_in(graph.objective.expr)
        )

    def _leave_out_inactive_nodes(self) -> None:
        """Leave out the free variables of inactive nodes, and the links that need those."""
        if all(node.active and not isinstance(node, Holder) for node in self.nodes):
            return
        pairs = zip(self.names, self.nodes, strict=True)
        leaves = [leaf for name, node in pairs for leaf in _leaves(name, node, True)]
        if all(active for _, _, active in leaves):
            return
        # Both go by the `id` of a variable. The second has only the free ones.
        active_node_of: dict[int, Any] = {}
        inactive_name_of: dict[int, str] = {}
        gone = []
        for name, node, active in leaves:
            for variable in Contents(node).variables:
                if active:
                    active_node_of[id(variable)] = node
                elif not variable.fixed:
                    inactive_name_of[id(variable)] = name
                    gone.append(variable)
        inner = [link for node in self.nodes for link in inner_links(node) if link.active]
        for row in self.links + inner + self.objectives:
            ids = list(map(id, variables_of(row)))
            ends = {active_node_of[key] for key in ids if key in active_node_of}
            idle = next((inactive_name_of[key] for key in ids if key in inactive_name_of), None)
            # A link to one active node can simply go. A wider one, or an objective, is still needed.
            is_link = row.ctype is pyo.Constraint
            if idle is not None and len(ends) > (1 if is_link else 0):
                raise ModelError(
                    f"The {self.graph_data.describe(row)} joins the inactive node {idle} to others that are "
                    f"active. Fix that node's variables in it{', or deactivate it' if is_link else ''}."
                )
            if idle is not None or (ids and not ends):
                gone.append(row)
        for name, scenarios in self.sets.items():
            for target in scenarios.targets:
                if (idle := inactive_name_of.get(id(target))) is not None:
                    raise ModelError(f"The scenarios {name} are linked to the inactive node {idle}")
        self.leave_out(gone)

    def maximises(self, of_scenarios: Iterable[tuple[str, Any]]) -> bool:
        """Return whether the graph is maximised, or raise `ModelError` if its objectives disagree.

        Args:
            of_scenarios: The sense of each scenario's objective, after the name of its set.
        """
        # For the error: something that maximises under True, and something that minimises under False.
        owners = {}
        replaced = [item for graph in self._overriding for item in graph.all_scenarios().values()]
        for name, sense in set(of_scenarios):
            if self.sets[name] in replaced:
                raise ModelError(
                    f"set_objective would discard the objective of the scenarios {name}. "
                    "Give it their total, or use the nodes' objectives, or deactivate the template's."
                )
            owners[sense == pyo.maximize] = f"node {name}"
        senses = {
            item.sense: name
            for name, node in zip(self.names, self.contents, strict=True)
            for item in node.objectives
        }
        owners |= {sense == pyo.maximize: f"node {name}" for sense, name in senses.items()}
        owners |= {
            item.sense == pyo.maximize: f"the {self.graph_data.describe(item)}" for item in self.objectives
        }
        if len(owners) > 1:
            raise ModelError(
                f"{owners[True][0].upper()}{owners[True][1:]} maximises and {owners[False]} minimises. "
                "Give them one sense, or state the graph's objective with graph.set_objective."
            )
        return True in owners


def _leaves(name: str, node: Any, active: bool) -> Iterator[tuple[str, Any, bool]]:
    """Yield the nodes that are not aggregates, with their names and whether they are active."""
    if members_of(node):
        for key, member in node.nodes.items():
            yield from _leaves(key, member, active and node.active)
    else:
        yield name, node, active and node.active
