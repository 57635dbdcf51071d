"""Convex quadratic programs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import ModelError
from ..io.labels import Labelled, has_labels
from ..solvers.arrays import Floats, Ints
from ..solvers.convex import batches, quadratic
from ..solvers.convex.repair import QuadraticSolution
from .arguments import Argument, Axes, BatchedArguments
from .core import UNSOLVED, ImplicitLayer, OnFailure, Solved, failures_of, implicit
from .precision import without_autocast
from .sparse import SparseQP, as_sparse
from .transforms import uncompiled

#: Rows of float32 data that are dependent to within this share count as dependent.
_FLOAT32_BLUR = 2e-6


class QuadraticLayer(ImplicitLayer):
    """The solver of `QPLayer`, and of the projections that are QPs."""

    def __init__(self, on_failure: OnFailure = "raise", *, warm_start: bool = False) -> None:
        super().__init__(on_failure)
        self.warm_start = warm_start
        self._last: tuple[tuple[int, ...], Ints] | None = None
        self._sparse = SparseQP()

    def _optimum(self, batch: BatchedArguments, arguments: list[Argument]) -> list[Tensor]:
        """z and the duals of the inequalities and of the equalities, for Q, q, G, h, A and b."""
        if any(argument.places is not None for argument in arguments):
            outputs, failures = self._sparse(arguments, batch.size, batch.dtype, self.warm_start)
            return self._settled(outputs, failures, batch.is_batched, batch.calls)
        tensors = [argument.tensor for argument in arguments]
        rounded = [tensor.numel() > 0 and tensor.dtype != torch.float64 for tensor in tensors]
        solve = partial(self._solve_dense, rounded[0], _FLOAT32_BLUR * any(rounded[2:]))
        outputs, failures = implicit(solve, tensors, batch.size, batch.dtype)
        if left := [entry for entry, failure in failures.items() if failure == UNSOLVED]:
            chosen = [Argument(tensor if len(tensor) == 1 else tensor[left]) for tensor in tensors]
            found, again = self._sparse(chosen, len(left), batch.dtype, False)
            places = (torch.tensor(left, device=batch.device),)
            outputs = [output.index_put(places, rows) for output, rows in zip(outputs, found, strict=True)]
            failures = {entry: failure for entry, failure in failures.items() if failure != UNSOLVED}
            failures |= {left[place]: failure for place, failure in again.items()}
        return self._settled(outputs, failures, batch.is_batched, batch.calls)

    def _solve_dense(self, is_rounded: bool, blur: float, arrays: list[Floats], size: int) -> Solved:
        problem = quadratic.Quadratic._make([*arrays, is_rounded, blur])
        n_equal, key = problem.b.shape[1], (size, problem.q.shape[1], problem.h.shape[1], problem.b.shape[1])
        last = self._last
        warm = last[1] if self.warm_start and last and last[0] == key else np.empty((size, 0), int)
        found = QuadraticSolution(problem, size, warm)
        found.check()
        self._last = key, found.working
        equalities, inequalities = found.y[:, :n_equal].copy(), found.y[:, n_equal:].copy()

        def pullback(of_outputs: list[Floats], needed: Sequence[bool]) -> list[Floats | None]:
            dz, dy = found.adjoint(of_outputs[0], np.concatenate(of_outputs[:0:-1], axis=1))
            db, dh = dy[:, :n_equal].copy(), dy[:, n_equal:].copy()

            def of_matrix(place: int, first: Floats, second: Floats) -> Floats | None:
                return (
                    batches.outer_products(first, found.z, second, dz, len(arrays[place]))
                    if needed[place]
                    else None
                )

            return [
                of_matrix(0, dz / 2, found.z / 2),
                dz,
                of_matrix(2, dh, inequalities),
                -dh,
                of_matrix(4, db, equalities),
                -db,
            ]

        failures = failures_of(found.codes)
        found.z[list(failures)] = 0.0
        return Solved([found.z, inequalities, equalities], failures, pullback)


def constraints(n: int, G: Any, h: Any, A: Any, b: Any) -> dict[str, tuple[Any, Axes]]:
    """As arguments of a `BatchedArguments`, with no rows for those that are left out."""
    found: dict[str, tuple[Any, Axes]] = {}
    for names, matrix, vector in ("Gh", G, h), ("Ab", A, b):
        absent = [
            part is None or (isinstance(part, Tensor) and part.shape == (0,)) for part in (matrix, vector)
        ]
        if absent[0] != absent[1] and not (absent[1] and vector is not None):
            raise ModelError(f"{names[0]} and {names[1]} must be given together")
        matrix, vector = (np.empty((0, n)), np.empty(0)) if absent[0] else (matrix, vector)
        found |= {names[0]: (matrix, (names, "n")), names[1]: (vector, (names,))}
    return found


def length(vector: Any, name: str) -> int:
    """Return the length of a vector, or of each in a batch."""
    if not isinstance(vector, Tensor) and has_labels(vector):
        vector = Labelled.of(vector, name).values
    shape = vector.shape if isinstance(vector, Tensor) else np.shape(vector)
    if not shape or not shape[-1]:
        raise ModelError(f"{name} must be a vector that is not empty, or a batch of them")
    return int(shape[-1])


class QPLayer(QuadraticLayer):
    """z = argmin ½zᵀQz + qᵀz subject to Gz ≤ h and Az = b, for a positive semidefinite Q.

    Args:
        on_failure: As for every layer: "raise" or "mask".
        warm_start: Start from the last call's active constraints.
        duals: Return (z, λ, ν), with Qz + q + Gᵀλ + Aᵀν = 0 and λ ≥ 0.
        smoothing: Adds this times ½‖z‖² to the cost, which gives a linear program a gradient by q.
    """

    def __init__(
        self,
        on_failure: OnFailure = "raise",
        *,
        warm_start: bool = False,
        duals: bool = False,
        smoothing: float = 0.0,
    ) -> None:
        super().__init__(on_failure, warm_start=warm_start)
        if not 0 <= smoothing < np.inf:
            raise ValueError(f"smoothing must be zero or more, not {smoothing!r}")
        self.duals, self.smoothing = duals, smoothing

    @uncompiled
    @without_autocast
    def forward(self, Q: Any, q: Any, G: Any = None, h: Any = None, A: Any = None, b: Any = None) -> Any:
        """Solve a batch of QPs. Each argument is batched on its first axis, or shared by the entries.

        Args:
            Q, q: The cost. Q may be None for a linear program.
            G, h, A, b: The constraints, of which either pair may be left out. Any matrix may be sparse.

        Returns:
            z, or (z, λ, ν) if the layer was made with `duals`.

        Raises:
            LayerError: If an entry has no solution, unless failures are masked.
            ModelError: If the shapes do not agree.
        """
        cost: dict[str, tuple[Any, Axes]] = {"q": (q, ("n",))} | ({} if Q is None else {"Q": (Q, ("n", "n"))})
        batch = BatchedArguments(cost | constraints(n := length(q, "q"), G, h, A, b), takes_sparse=True)
        linear, matrix, rest = batch.arguments[0], batch.arguments[1], batch.arguments[-4:]
        if Q is None:
            matrix = batch.identity(n, self.smoothing)
        elif self.smoothing and matrix.places is None:
            matrix = Argument(
                matrix.tensor + self.smoothing * torch.eye(n, dtype=batch.dtype, device=batch.device)
            )
        elif self.smoothing and matrix.places is not None:
            shift, places = as_sparse(batch.identity(n, self.smoothing))
            matrix = Argument(
                torch.hstack([matrix.tensor, shift.expand(len(matrix.tensor), n)]),
                np.hstack([matrix.places, places]),
            )
        z, inequalities, equalities = self._optimum(batch, [matrix, linear, *rest])
        return (z, inequalities, equalities) if self.duals else z
