"""QPs as graphs, for the interior-point solver: sparse ones, and any that the dense method leaves."""

from typing import Any

import numpy as np
import pyomo.environ as pyo
import torch
from scipy.sparse import coo_array, diags_array
from scipy.sparse.linalg import splu
from torch import Tensor

from ..graph import ModelGraph
from ..solvers.arrays import Floats, Ints, groups
from ..solvers.convex import codes
from .arguments import Argument
from .core import Failure, Solved, failures_of, implicit
from .graph import solve_batch
from .graph_batch import BatchSolver
from .transforms import as_array, is_tracked

#: The solver's tolerance is tight, since gradients are only as accurate as the solution.
_TOL = 1e-11
#: A convex QP takes tens of iterations, so one that takes more has gone wrong.
_MAX_ITER = 500


class SparseQP:
    """It keeps the graph for the last pattern of entries."""

    def __init__(self) -> None:
        self._last: tuple[Any, BatchSolver] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseQP, ()

    def __call__(
        self, arguments: list[Argument], size: int, dtype: torch.dtype, warm_start: bool
    ) -> tuple[list[Tensor], dict[int, Failure]]:
        """As `implicit` gives them: z and the two duals, for Q, q, G, h, A and b."""
        values, patterns = zip(*map(as_sparse, arguments[::2]), strict=True)
        vectors = [argument.tensor for argument in arguments[1::2]]
        lengths = [vector.shape[1] for vector in vectors]
        key = lengths, [pattern.tobytes() for pattern in patterns]
        if (last := self._last) is None or last[0] != key:
            self._last = last = key, _solver(list(patterns), lengths)
        solver, margin = last[1], 1e-7 if values[0].dtype == torch.float64 else 1e-5

        def solve(arrays: list[Floats], size: int) -> Solved:
            convex = [_is_semidefinite(row, patterns[0], lengths[0], margin) for row in arrays[0]]
            solved = solve_batch(solver, warm_start, arrays, size)
            solved.failures.update(
                failures_of(np.where(np.broadcast_to(convex, size), codes.SOLVED, codes.NOT_CONVEX))
            )
            return solved

        (z, *duals), failures = implicit(solve, [*values, *vectors], size, dtype)
        return [z, *(-dual for dual in duals)], failures


def _is_semidefinite(values: Floats, pattern: Ints, n: int, margin: float) -> bool:
    """True as well for data that is not finite, which the solver reports."""
    matrix = coo_array((values, tuple(pattern)), (n, n))
    matrix, diagonal = matrix + matrix.T, 2 * np.abs(matrix.diagonal())
    if not np.isfinite(values).all() or not matrix.count_nonzero():
        return True
    shifted = matrix + diags_array(margin * np.maximum(diagonal, 1e-6 * diagonal.max()) + 1e-300)
    factors = splu(shifted.tocsc(), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
    return bool((factors.U.diagonal() > 0).all())


def as_sparse(matrices: Argument) -> tuple[Tensor, Ints]:
    """A dense matrix keeps its zeros only if it needs their gradient."""
    tensor, places = matrices
    if places is None:
        found = (torch.ones_like(tensor[0]) if is_tracked(tensor) else (tensor != 0).any(dim=0)).nonzero().T
        return tensor[:, found[0], found[1]], as_array(found)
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
