"""QPs as graphs, for the interior-point solver: sparse ones, and any that the dense method leaves."""

from functools import partial
from typing import Any

import pyomo.environ as pyo
import torch
from torch import Tensor

from ..graph import ModelGraph
from ..graph.batch import BatchSolver
from ..solvers.arrays import Ints, groups
from .core import Argument, Failure, implicit
from .graph import solve_batch

_TOL, _MAX_ITER = 1e-10, 500


class SparseQP:
    """It keeps the graph for the last pattern of entries."""

    def __init__(self) -> None:
        self._last: tuple[Any, BatchSolver] | None = None

    def __call__(
        self, arguments: list[Argument], size: int, dtype: torch.dtype, warm_start: bool
    ) -> tuple[list[Tensor], dict[int, Failure]]:
        """As `implicit` gives them: z and the two duals, for Q, q, G, h, A and b."""
        values, patterns = zip(*map(as_sparse, arguments[::2]), strict=True)
        vectors = [argument.tensor for argument in arguments[1::2]]
        lengths = [vector.shape[1] for vector in vectors]
        key = lengths, [pattern.tobytes() for pattern in patterns]
        if self._last is None or self._last[0] != key:
            self._last = key, _solver(list(patterns), lengths)
        (z, *duals), failures = implicit(
            partial(solve_batch, self._last[1], warm_start), [*values, *vectors], size, dtype
        )
        return [z, *(-dual for dual in duals)], failures


def as_sparse(matrices: Argument) -> tuple[Tensor, Ints]:
    """A dense matrix keeps its zeros only if it needs their gradient."""
    tensor, places = matrices
    if places is None:
        found = (torch.ones_like(tensor[0]) if tensor.requires_grad else (tensor != 0).any(dim=0)).nonzero().T
        return tensor[:, found[0], found[1]], found.cpu().numpy()
    return tensor, places


def _solver(patterns: list[Ints], lengths: list[int]) -> BatchSolver:
    graph, m = ModelGraph(), pyo.ConcreteModel()
    m.Q, m.G, m.A, m.q, m.h, m.b = inputs = [
        pyo.Param(range(count), mutable=True, initialize=0.0)
        for count in (*(pattern.shape[1] for pattern in patterns), *lengths)
    ]
    m.z = pyo.Var(range(lengths[0]), initialize=0.0)
    z = list(m.z.values())
    quadratic = pyo.quicksum(
        entry * z[i] * z[j] for entry, (i, j) in zip(m.Q.values(), patterns[0].T.tolist(), strict=True)
    )
    m.cost = pyo.Objective(expr=0.5 * quadratic + pyo.quicksum(entry * z[i] for i, entry in m.q.items()))

    def bodies(entries: Any, pattern: Ints, count: int) -> list[Any]:
        found, columns = [0 * z[0]] * count, pattern[1].tolist()
        for row, members in groups(pattern[0]):
            found[row] = pyo.quicksum(entries[at] * z[columns[at]] for at in members.tolist())
        return found

    inequalities, equalities = bodies(m.G, patterns[1], lengths[1]), bodies(m.A, patterns[2], lengths[2])
    m.inequality = pyo.Constraint(range(lengths[1]), rule=lambda m, row: inequalities[row] <= m.h[row])
    m.equality = pyo.Constraint(range(lengths[2]), rule=lambda m, row: equalities[row] == m.b[row])
    graph.add_node("qp", m)
    return BatchSolver(graph, inputs, [m.z, m.inequality, m.equality], _TOL, _MAX_ITER)
