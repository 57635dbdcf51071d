"""QPs as graphs, for the interior-point solver: those with sparse matrices, and any that the dense method leaves."""

from functools import partial
from typing import Any

import numpy as np
import pyomo.environ as pyo
import torch
from torch import Tensor

from ..graph import ModelGraph
from ..graph.batch import BatchSolver
from ..solvers.arrays import Ints, groups
from .core import Failure, implicit
from .graph import solve_batch

_TOL, _MAX_ITER = 1e-10, 500


class SparseQP:
    """It keeps the graph for the last pattern of entries."""

    def __init__(self) -> None:
        self._last: tuple[Any, BatchSolver] | None = None

    def __call__(self, tensors: list[Tensor], size: int, dtype: torch.dtype, warm_start: bool) -> tuple[list[Tensor], dict[int, Failure]]:
        """As `implicit` gives them: z and the two duals, for Q, q, G, h, A and b."""
        patterns, values = zip(*map(_entries, tensors[::2]), strict=True)
        lengths = [vector.shape[1] for vector in tensors[1::2]]
        key = lengths, [pattern.tobytes() for pattern in patterns]
        if self._last is None or self._last[0] != key:
            self._last = key, _solver(list(patterns), lengths)
        (z, *duals), failures = implicit(partial(solve_batch, self._last[1], warm_start), [*values, *tensors[1::2]], size, dtype)
        return [z, *(-dual for dual in duals)], failures


def _entries(matrices: Tensor) -> tuple[Ints, Tensor]:
    """The places that any of the matrices has, and each one's values there. A zero may need a gradient too."""
    if not matrices.is_sparse:
        places = (torch.ones_like(matrices[0]) if matrices.requires_grad else (matrices != 0).any(dim=0)).nonzero().T
        return places.cpu().numpy(), matrices[:, places[0], places[1]]
    matrices, width = matrices.coalesce(), matrices.shape[2]
    entries, rows, columns = matrices.indices()
    keys, slots = torch.unique(rows * width + columns, return_inverse=True)
    values = matrices.values().new_zeros((len(matrices), len(keys))).index_put((entries, slots), matrices.values())
    return np.array(np.divmod(keys.cpu().numpy(), width)), values


def _solver(patterns: list[Ints], lengths: list[int]) -> BatchSolver:
    graph, m = ModelGraph(), pyo.ConcreteModel()
    m.Q, m.G, m.A, m.q, m.h, m.b = inputs = [
        pyo.Param(range(count), mutable=True, initialize=0.0) for count in (*(pattern.shape[1] for pattern in patterns), *lengths)
    ]
    m.z = pyo.Var(range(lengths[0]), initialize=0.0)
    z = list(m.z.values())
    quadratic = pyo.quicksum(entry * z[i] * z[j] for entry, (i, j) in zip(m.Q.values(), patterns[0].T.tolist(), strict=True))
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
