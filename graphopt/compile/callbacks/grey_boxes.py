"""PyNumero's `ExternalGreyBoxBlock` as Pyomo rows that call a black box."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyomo.environ as pyo

from ...errors import ModelError
from ...solvers.arrays import Floats
from .expressions import outputs_of
from .matrix_box import Entries, MatrixBox, joined


class _GreyBox(MatrixBox):
    """A box whose outputs are the residuals of the model's equalities, its outputs, and any objective."""

    def __init__(self, name: str, model: Any, inputs: list[Any]) -> None:
        self._n_equalities, self._n_own_outputs = model.n_equality_constraints(), model.n_outputs()
        self._n_rows = self._n_equalities + self._n_own_outputs
        self._has_objective = bool(model.has_objective())
        super().__init__(f"grey-box block {name}", model, self._n_rows + self._has_objective, inputs)

    def _set_point(self, x: Floats) -> None:
        self.model.set_input_values(x)

    def _values(self) -> Floats:
        parts = [
            (self._n_equalities, self.model.evaluate_equality_constraints),
            (self._n_own_outputs, self.model.evaluate_outputs),
            (int(self._has_objective), self.model.evaluate_objective),
        ]
        return np.concatenate([self.numbers(evaluate(), size) for size, evaluate in parts if size])

    def _jacobian(self) -> Entries:
        model, parts = self.model, []
        if self._n_equalities:
            parts.append(self._entries(model.evaluate_jacobian_equality_constraints(), self._n_equalities))
        if self._n_own_outputs:
            matrix = model.evaluate_jacobian_outputs()
            parts.append(self._entries(matrix, self._n_own_outputs, self._n_equalities))
        if self._has_objective:
            gradient = self.numbers(model.evaluate_grad_objective(), self.n_inputs)
            parts.append(self._entries(gradient[None], 1, self._n_rows))
        return joined(parts)

    def _hessian(self, weights: Floats) -> Entries | None:
        try:
            return joined(list(self._hessians(weights))) if self._has_hessians() else None
        except NotImplementedError:
            return None

    def _has_hessians(self) -> bool:
        sizes = {
            "equality_constraints": self._n_equalities,
            "outputs": self._n_own_outputs,
            "objective": self._has_objective,
        }
        return all(hasattr(self.model, f"evaluate_hessian_{part}") for part, size in sizes.items() if size)

    def _hessians(self, weights: Floats) -> Iterator[Entries]:
        model = self.model
        if self._n_equalities:
            model.set_equality_constraint_multipliers(weights[: self._n_equalities].copy())
            yield self._triangle(model.evaluate_hessian_equality_constraints())
        if self._n_own_outputs:
            model.set_output_constraint_multipliers(weights[self._n_equalities : self._n_rows].copy())
            yield self._triangle(model.evaluate_hessian_outputs())
        if self._has_objective:
            yield self._triangle(model.evaluate_hessian_objective(), weights[-1])


class GreyBoxRows:
    """The constraints and the objective that one block stands for.

    They take the block for their parent, and so have names and nodes. But they are not among its components,
    so that the model stays as Pyomo's other solvers expect it.
    """

    def __init__(self, block: Any) -> None:
        self.model = model = block.get_external_model()
        self.inputs, self.outputs = list(block.inputs.values()), list(block.outputs.values())
        self.constraints: list[Any] = []
        self.objectives: list[Any] = []
        #: What the cyipopt solver calls each constraint in a `dual` suffix, after the block's name.
        self.labels = [*model.equality_constraint_names()]
        self.labels += [f"output_constraints[{name}]" for name in model.output_names()]
        self._components: list[Any] = []
        if not self.labels and not model.has_objective():
            return
        values = iter(outputs_of(_GreyBox(block.name, model, self.inputs), self.inputs))
        residuals = {name: next(values) == 0 for name in model.equality_constraint_names()}
        named = zip(model.output_names(), self.outputs, strict=True)
        outputs = {name: next(values) - variable == 0 for name, variable in named}
        for name, relations in ("equality_constraints", residuals), ("output_constraints", outputs):
            rows = self._beside(block, pyo.Constraint(pyo.Any, name=name))
            self.constraints += [rows.add(key, relation) for key, relation in relations.items()]
        if len(self.constraints) < len(self.labels):
            raise ModelError(f"The grey-box block {block.name} gives one name to two of its equalities")
        self.objectives += [
            self._beside(block, pyo.Objective(expr=cost, name="objective")) for cost in values
        ]

    def _beside(self, block: Any, component: Any) -> Any:
        """Give a component the block as its parent, without adding it to the block."""
        component._parent = weakref.ref(block)
        component.construct()
        self._components.append(component)
        return component

    def describes(self, block: Any) -> bool:
        """Return whether the block still has the model and the variables that these rows were made for."""
        return self.model is block.get_external_model() and all(
            list(map(id, known)) == list(map(id, now.values()))
            for known, now in ((self.inputs, block.inputs), (self.outputs, block.outputs))
        )


def rows_of(block: Any) -> GreyBoxRows:
    """Return the rows that a grey-box block stands for.

    They are the same objects each time, until the block is given another model. A clone of it has their
    clones.
    """
    if getattr(block, "inputs", None) is None:
        raise ModelError(f"The grey-box block {block.name} has no model. Call its set_external_model.")
    kept = block.private_data()
    if "rows" not in kept or not kept["rows"].describes(block):
        kept["rows"] = GreyBoxRows(block)
    rows: GreyBoxRows = kept["rows"]
    return rows


def by_block(duals: Iterable[tuple[Any, float]]) -> dict[Any, Any]:
    """Return the entries of a `dual` suffix, given pairs of a row and its dual.

    As from Pyomo's cyipopt solver, a grey-box block has one entry, which is a dictionary of its duals by
    name.
    """
    entries: dict[Any, Any] = dict(duals)
    parents = {component.parent_block() for component in {row.parent_component() for row in entries}}
    for block in (block for block in parents if block is not None and is_grey_box(block.ctype)):
        rows = rows_of(block)
        labelled = zip(rows.labels, rows.constraints, strict=True)
        entries[block] = {
            f"{block.name}.{label}": entries.pop(row) for label, row in labelled if row in entries
        }
    return entries


def is_grey_box(ctype: type | None) -> bool:
    """Return whether a component's type is that of a grey-box block. A removed row has no type.

    It goes by name, since importing PyNumero's class would slow every start.
    """
    return ctype is not None and any(cls.__name__ == "ExternalGreyBoxBlock" for cls in ctype.__mro__)
