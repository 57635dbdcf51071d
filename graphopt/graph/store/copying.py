"""Independent copies of a graph."""

from typing import Any

import pyomo.environ as pyo
from pyomo.core.base.block import BlockData
from pyomo.core.expr import identify_mutable_parameters, identify_variables, replace_expressions

from ...errors import ModelError
from .graph_data import GraphData
from .origins import Origin, all_origins, follow_origins, own_origins
from .scenarios import ScenarioComponent, Scenarios


class Copier:
    """This copies a `GraphData` when it is called, and then knows the copy, or *twin*, of everything in it.

    As in Pyomo's `clone`, a parameter that lives on no node stays shared.
    """

    def __init__(self) -> None:
        self._memo: dict[Any, Any] = {}
        # The memo goes by identity, so the originals must outlive it.
        self._originals: list[Any] = []

    def __call__(self, graph_data: GraphData) -> GraphData:
        # A copy would not know of edits that are still to be taken in.
        follow_origins(graph_data)
        for origin in all_origins(graph_data):
            origin.update()
        models = [model for origin in own_origins(graph_data) for model in origin.models()]
        for model in [*models, graph_data.root]:
            self._clone(model)
        twin: GraphData = self.twin(graph_data)
        return twin

    def _clone(self, model: BlockData) -> None:
        """Clone a model into the memo, unless it has been copied already."""
        if self._memo.get(id(model), model) is model:
            self._memo.pop(id(model), None)
            self._originals.append(model)
            model.clone(self._memo)

    def twin(self, item: Any) -> Any:
        """Return an item's copy, and make it if need be. What is not part of the graph is its own twin."""
        if id(item) not in self._memo:
            if isinstance(item, GraphData):
                self._copy_graph_data(item)
            elif isinstance(item, Scenarios):
                self._memo[id(item)] = item.copied(self.twin, self._memo)
            elif isinstance(item, Origin):
                self._memo[id(item)] = item.copied(self.twin)
            else:
                return item
            self._originals.append(item)
        return self._memo[id(item)]

    def find(self, item: Any) -> Any:
        """Return the copy of a user's item, or of each in a list. Raise `ModelError` if it has none."""
        if isinstance(item, ScenarioComponent):
            return ScenarioComponent(self.find(item.scenarios), item.name, item.is_link)
        if isinstance(item, list | tuple):
            return [self.find(each) for each in item]
        if (found := self._memo.get(id(item), item)) is item:
            raise ModelError(f"{getattr(item, 'name', item)} is not part of the graph that was copied")
        return found

    def translated(self, item: Any) -> Any:
        """Return a component's twin, or an expression in twins. A parameter on no node is its own twin."""
        if not hasattr(item, "ctype"):
            leaves = (*identify_variables(item), *identify_mutable_parameters(item))
            return replace_expressions(item, {id(leaf): self.translated(leaf) for leaf in leaves})
        return self._memo.get(id(item), item) if item.ctype is pyo.Param else self.find(item)

    def _copy_graph_data(self, old: GraphData) -> None:
        twin = self.twin
        new = self._memo[id(old)] = GraphData(twin(old.origin))
        new.root = twin(old.root)
        new.unnamed_links = twin(old.unnamed_links)
        new.objective = twin(old.objective)
        for name, node in old.nodes.items():
            new.add_node(name, twin(node))
        for name, child in old.subgraphs.items():
            new.add_subgraph(name, twin(child))
        new.scenarios = {name: twin(item) for name, item in old.scenarios.items()}
        new.links = dict.fromkeys(map(twin, old.links))
        new.late_links = dict.fromkeys(map(twin, old.late_links))
        new.components = {
            name: (twin(component), list(map(twin, held)))
            for name, (component, held) in old.components.items()
        }
        new.inherited, new.version = list(map(twin, old.inherited)), old.version
