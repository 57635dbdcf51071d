"""A PyNumero `NLP` as a Pyomo model whose rows call a black box."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.contrib.pynumero.interfaces.nlp import NLP

from ...errors import ModelError
from ...solvers.arrays import Floats
from .expressions import outputs_of
from .matrix_box import Entries, MatrixBox, joined


class _NLPBox(MatrixBox):
    """A box whose outputs are the NLP's constraints, and then its objective."""

    def __deepcopy__(self, memo: dict[int, Any]) -> _NLPBox:
        """Copies of a graph share the NLP, which may hold a compiled library's memory."""
        return self

    def _set_point(self, x: Floats) -> None:
        self.model.set_primals(x)

    def _values(self) -> Floats:
        nlp, n_rows = self.model, self.n_outputs - 1
        rows = self.numbers(_flat(nlp.evaluate_constraints()) if n_rows else (), n_rows)
        return np.append(rows, self.numbers(nlp.evaluate_objective(), 1))

    def _jacobian(self) -> Entries:
        nlp, n_rows = self.model, self.n_outputs - 1
        gradient = self.numbers(_flat(nlp.evaluate_grad_objective()), self.n_inputs)
        of_rows = [self._entries(nlp.evaluate_jacobian(), n_rows)] if n_rows else []
        return joined([*of_rows, self._entries(gradient[None], 1, n_rows)])

    def _hessian(self, weights: Floats) -> Entries | None:
        nlp = self.model
        if hasattr(nlp, "has_hessian_support") and not nlp.has_hessian_support():
            return None
        try:
            nlp.set_duals(weights[:-1].copy())
            nlp.set_obj_factor(float(weights[-1]))
            try:
                matrix = nlp.evaluate_hessian_lag()
            finally:
                nlp.set_obj_factor(1.0)
        except NotImplementedError:
            return None
        return None if matrix is None else self._triangle(matrix)


def model_of(name: str, nlp: Any) -> Any:
    """Return a Pyomo model that calls an NLP. `ModelGraph.add_nlp` describes its components."""
    if not isinstance(nlp, NLP):
        raise ModelError(f"Node {name} needs a PyNumero NLP, not {type(nlp).__name__}")
    n, m = nlp.n_primals(), nlp.n_constraints()
    if not n:
        raise ModelError(f"The NLP of node {name} has no variables")

    def read(method: str, size: int) -> list[float]:
        found = _flat(getattr(nlp, method)() if size else ()).astype(float)
        if len(found) != size or np.isnan(found).any():
            raise ModelError(f"The NLP of node {name} must give {size} numbers from {method}(), with no NaN")
        numbers: list[float] = found.tolist()
        return numbers

    model = pyo.ConcreteModel()
    model.variables = pyo.Var(_keys(nlp.primals_names(), n))
    primals = list(model.variables.values())
    given = (read(method, n) for method in ("init_primals", "primals_lb", "primals_ub"))
    for variable, start, lower, upper in zip(primals, *given, strict=True):
        variable.value, variable.bounds = start, (lower, upper)
    model.primals = pyo.Reference(primals)

    *bodies, cost = outputs_of(_NLPBox(f"NLP {name}", nlp, m + 1, primals), primals)
    keys = _keys(nlp.constraint_names(), m)
    model.constraints = pyo.Constraint(keys)
    bounds = read("constraints_lb", m), read("constraints_ub", m)
    for key, body, lower, upper in zip(keys, bodies, *bounds, strict=True):
        model.constraints[key] = body == lower if lower == upper else pyo.inequality(lower, body, upper)
    model.objective = pyo.Objective(expr=cost)
    return model


def _flat(vector: Any) -> Floats:
    """PyNumero's `BlockVector` has to be flattened by its own method."""
    return np.asarray(vector.flatten() if isinstance(vector, np.ndarray) else vector)


def _keys(names: Sequence[str], size: int) -> Sequence[Any]:
    """Return the names as indices, or else positions if the names repeat or only spell out the positions."""
    is_named = len(set(names)) == len(names) == size and list(names) != list(map(str, range(size)))
    return list(names) if is_named else range(size)
