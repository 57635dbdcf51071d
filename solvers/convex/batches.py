"""Runs the kernels for dense QPs on the pieces of a batch, in threads."""

import numpy as np

from ..arrays import Floats, Ints
from ..threads import in_threads, pieces
from . import quadratic
from .quadratic import Optimum, Quadratic

# The rough time for one QP has a fixed part,
_QP_SECONDS = 2e-6
# and a part for each entry of its matrices.
_ENTRY_SECONDS = 1e-8
#: The rough time for each entry of a matrix that is only read or written once.
PASS_SECONDS = 1.5e-9


def n_entries(problem: Quadratic) -> int:
    """Return the number of entries in the matrices of one QP."""
    n = problem.q.shape[1]
    return int(n * (n + problem.h.shape[1] + problem.b.shape[1]))


def _pieces(problem: Quadratic, batch: int) -> list[slice]:
    return pieces(batch, batch * (_QP_SECONDS + _ENTRY_SECONDS * n_entries(problem)))


def solve(problem: Quadratic, batch: int, hints: Ints) -> Optimum:
    """Run `quadratic.solve` in threads."""

    def solve_piece(piece: slice) -> Optimum:
        return quadratic.solve(problem.take(piece), piece.stop - piece.start, hints[piece])

    parts = in_threads(solve_piece, _pieces(problem, batch))
    return Optimum._make(map(np.concatenate, zip(*parts, strict=True)))


def adjoint(problem: Quadratic, found: Optimum, of_z: Floats, of_y: Floats) -> tuple[Floats, Floats]:
    """Run `quadratic.adjoint` in threads."""

    def solve_piece(piece: slice) -> tuple[Floats, Floats]:
        own = Optimum._make(array[piece] for array in found)
        return quadratic.adjoint(problem.take(piece), own, of_z[piece], of_y[piece])

    dz, dy = zip(*in_threads(solve_piece, _pieces(problem, len(of_z))), strict=True)
    return np.concatenate(dz), np.concatenate(dy)


def outer_products(a: Floats, b: Floats, c: Floats, d: Floats, count: int) -> Floats:
    """Return a bᵀ + c dᵀ for each problem, or their sum if `count` is 1."""
    out = np.zeros((count, a.shape[1], b.shape[1]))

    def add(piece: slice) -> None:
        quadratic.add_outer_products(a[piece], b[piece], c[piece], d[piece], out[piece])

    # A sum has one matrix to write to, so it cannot be shared out.
    parts = pieces(count, out.size * PASS_SECONDS) if count > 1 else [slice(None)]
    list(in_threads(add, parts))
    return out
