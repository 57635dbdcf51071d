"""The nearest point of a convex set, differentiable in the point and in the set."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..solvers import Status
from ..solvers.arrays import Floats
from ..solvers.convex import batches
from ..solvers.convex.cone import Cones, ConeSolution
from .arguments import Argument, BatchedArguments
from .core import Failure, ImplicitLayer, Solved, failures_of
from .precision import without_autocast
from .qp import QuadraticLayer, constraints, length
from .transforms import uncompiled


class _LinearProjection(QuadraticLayer):
    """A projection onto linear constraints is solved as a QP whose Hessian is the identity."""

    def _nearest(self, batch: BatchedArguments, y: Tensor, rows: list[Argument]) -> Tensor:
        return self._optimum(batch, [batch.identity(y.shape[1]), Argument(-y), *rows])[0]


class PolytopeProjection(_LinearProjection):
    """This layer projects points onto a polytope, differentiably in the points and the constraints."""

    @uncompiled
    @without_autocast
    def forward(self, y: Any, G: Any = None, h: Any = None, A: Any = None, b: Any = None) -> Tensor:
        """Return the nearest x to y with Gx ≤ h and Ax = b. Either pair may be left out.

        Each argument is batched on its first axis, or shared by the entries.

        Raises:
            LayerError: If an entry has no solution, unless failures are masked.
            ModelError: If the shapes do not agree.
        """
        batch = BatchedArguments(
            {"y": (y, ("n",))} | constraints(length(y, "y"), G, h, A, b), takes_sparse=True
        )
        return self._nearest(batch, batch.tensors[0], batch.arguments[1:])


class HalfSpaceProjection(_LinearProjection):
    """This layer projects points onto a half-space, differentiably in all its arguments."""

    @uncompiled
    @without_autocast
    def forward(self, y: Any, a: Any, b: Any) -> Tensor:
        """Return the nearest x to y with aᵀx ≤ b.

        Each argument is batched on its first axis, or shared by the entries.

        Raises:
            LayerError: If an entry has no solution, unless failures are masked.
            ModelError: If the shapes do not agree.
        """
        n, batch = length(y, "y"), BatchedArguments({"y": (y, ("n",)), "a": (a, ("n",)), "b": (b, ())})
        y, a, b = batch.tensors
        return self._nearest(
            batch,
            y,
            list(map(Argument, [a[:, None], b[:, None], y.new_empty((1, 0, n)), y.new_empty((1, 0))])),
        )


class ConeProjection(ImplicitLayer):
    """This layer projects points onto a second-order cone constraint, differentiably."""

    @uncompiled
    @without_autocast
    def forward(self, y: Any, A: Any, b: Any, c: Any, d: Any) -> Tensor:
        """Return the nearest x to y with ‖Ax + b‖ ≤ cᵀx + d.

        Each argument is batched on its first axis, or shared by the entries.

        Raises:
            LayerError: If an entry has no solution, unless failures are masked.
            ModelError: If the shapes do not agree.
        """
        length(y, "y")
        arguments = {"y": (y, ("n",)), "A": (A, ("m", "n")), "b": (b, ("m",)), "c": (c, ("n",)), "d": (d, ())}
        return self._run(_project, BatchedArguments(dict(arguments)))[0]


def _project(arrays: list[Floats], size: int) -> Solved:
    found = ConeSolution(Cones._make(arrays), size)
    failures = failures_of(found.codes)
    failures |= {entry: Failure(Status.FAILED, fault) for entry, fault in found.faults.items()}
    found.x[list(failures)] = found.multipliers[list(failures)] = 0.0

    def pullback(of_outputs: list[Floats], _: Sequence[bool]) -> list[Floats]:
        of_y, of_offsets = found.adjoint(of_outputs[0])
        count = max(len(arrays[1]), len(arrays[3]))
        of_slopes = batches.outer_products(of_offsets, found.x, found.multipliers, of_y, count)
        return [of_y, of_slopes[:, 1:], of_offsets[:, 1:], of_slopes[:, 0], of_offsets[:, 0]]

    return Solved([found.x], failures, pullback)
