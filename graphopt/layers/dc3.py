"""DC3: a partial answer, completed through the equalities and corrected along them.

It follows Donti, Rolnick and Kolter, whose corrections are gradient steps where these are projections.
As in their paper, x is the data, y the whole answer, and z the part of y that a network gives.
"""

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..errors import ModelError
from ..io.labels import Axis, common_labels, in_order, labels_of
from ..solvers.arrays import Floats
from ..solvers.convex import boxed
from .completion import (
    CompletionTangent,
    ConstraintFunctions,
    DenseCompletion,
    Function,
    SparseCompletion,
    SparseJacobian,
    allowed_misses,
    limit_sizes,
)
from .core import ImplicitLayer, OnFailure, Solved, failures_of, implicit
from .per_thread import PerThread
from .precision import refuse_half, without_autocast
from .transforms import MappedCalls, as_floats, is_transformed, like, uncompiled, untransformed

#: Of adding limits to one projection. What is still broken then is left to the next correction.
_MOST_ROUNDS = 8
#: While its limits conflict, an entry goes on if each step leaves less than this share of its violation.
_LEAST_PROGRESS = 0.7


class DC3Layer(ImplicitLayer):
    """From z = y[partial], the y with equalities(y, x) = 0, moved along them until inequalities(y, x) ≤ 0.

    An entry fails if it cannot be completed. One that cannot be corrected is returned as it stands, and
    `feasible` tells which those are.

    Args:
        equalities, inequalities: Each takes y and x with the batch on their first axes, and returns the
            shape (batch, rows). Row i may depend on no other row of y or x. There may be no inequalities.
        partial: The places in y of the variables that the network gives.
        start: The y from which Newton's method starts.
        on_failure: As for every layer: "raise" or "mask".
        bounds: The lower and the upper bounds of y. A variable whose bounds are equal is held there.
        scale: For each variable of z, the change that counts as 1 in the length of a correction.
        steps: The most corrections.
        tol: The violation at which they end. By default it is 1e-7 of a limit's terms, or 1e-5 in float32.
            It is then also below 1e-6 or 1e-4 in the limit's own units, unless rounding explains more.
        jacobians: Of the equalities and of the inequalities, in place of autograd's dense ones.

    If `start` or the bounds have labels, the first of them give y its order, and `partial` may list labels.
    A `scale` with labels follows those of y, or else its places.
    """

    _violations = PerThread[Tensor]()
    _feasible = PerThread[Tensor]()

    def __init__(
        self,
        equalities: Function,
        inequalities: Function | None,
        partial: Sequence[int] | ArrayLike,
        start: ArrayLike,
        on_failure: OnFailure = "raise",
        *,
        bounds: tuple[ArrayLike | None, ArrayLike | None] = (None, None),
        scale: ArrayLike = 1.0,
        steps: int = 10,
        tol: float | None = None,
        jacobians: tuple[SparseJacobian, SparseJacobian] | None = None,
    ) -> None:
        super().__init__(on_failure)
        labels = common_labels(map(labels_of, (start, *bounds)))
        start = np.asarray(in_order(start, "start", labels), float)
        self.partial = _places(partial, labels)
        if start.ndim != 1 or not np.isfinite(start).all():
            raise ModelError("start must be a vector of finite numbers")
        places = self.partial.tolist() if self.partial.ndim == 1 and self.partial.dtype.kind in "iu" else []
        if not 0 < len(places) == len(set(places) & set(range(len(start)))):
            raise ModelError(f"partial must list different places in y, from 0 to {len(start) - 1}")
        lower, upper = (
            _vector("Each of the bounds", absent if side is None else side, labels, len(start))
            for side, absent in zip(bounds, (-np.inf, np.inf), strict=True)
        )
        labels = labels or range(len(start))
        self.scale = _vector("scale", scale, [labels[place] for place in places], len(places), labels)
        if not (lower <= upper).all() or (lower == upper)[places].any():
            raise ModelError("No lower bound may be above its upper one, nor equal to it in `partial`")
        if not ((self.scale > 0) & np.isfinite(self.scale)).all():
            raise ModelError("scale must be positive")
        self._start, sides = np.where(lower == upper, lower, start), np.array([-lower, upper])
        self._box = np.array([lower[places], upper[places]])
        given = np.append(places, np.flatnonzero(lower == upper))
        # Clipping and the projection keep these within their bounds, which so need no place among the limits.
        sides[:, given] = np.inf
        side, bounded = np.nonzero(np.isfinite(sides))
        inequalities = inequalities or _none
        self._system = ConstraintFunctions(
            equalities, inequalities, given, len(places), bounded, 2.0 * side - 1, sides[side, bounded]
        )
        # Freeing a large block makes glibc keep freed memory, which would else be faulted in at each step.
        np.empty(31 * 2**20, np.uint8)
        self.steps, self.tol, self._jacobians = steps, tol, jacobians
        self._completion: DenseCompletion | SparseCompletion | None = None
        self._violations, self._feasible = torch.empty(0), torch.empty(0, dtype=torch.bool)

    @property
    @uncompiled
    def violations(self) -> Tensor:
        """For each entry in this thread's last call, by how much it breaks the inequalities or the bounds."""
        return self._calls.unfold(self._violations)

    @property
    @uncompiled
    def feasible(self) -> Tensor:
        """For each entry in this thread's last call, whether it meets all the constraints."""
        return self._calls.unfold(self._feasible)

    @uncompiled
    def forward(
        self, z: Tensor, x: Tensor, start: Tensor | None = None, *, pull: Tensor | None = None
    ) -> Tensor:
        """Complete a partial answer, and correct it.

        The first correction goes to the point nearest z that meets the inequalities, as they are linearised
        where z is clipped to its bounds. Each later one is the shortest step that meets them again.

        Args:
            z: The partial answers, of the shape (batch, len(partial)).
            x: The data, with the same batch.
            start: For each entry, the y from which Newton's method starts. By default it is the layer's.
            pull: Makes the first correction aim at z + pull, even where z is feasible.

        Returns:
            y, with a row for each entry. Read `feasible` to see which meet the inequalities.

        Raises:
            LayerError: If an entry cannot be completed, unless failures are masked.
            ModelError: If the shapes do not agree.
        """
        return self._run_on(DC3Layer._corrected, z, x, start, pull)

    def _corrected(self, z: Tensor, x: Tensor, start: Tensor | None, pull: Tensor | None) -> Tensor:
        y, limits, allowed = self._completed(self._clipped(z), x, start)
        assert self._completion is not None
        entries, aims = self._first_aims(z, pull)
        limits, allowed = limits[entries], allowed[entries]
        likely = self._likely(limits, allowed, x, pull)
        for _ in range(self.steps):
            if not len(entries):
                break
            here, data = y[entries], x[entries]
            tangent = self._completion.tangent(here, data)
            steps, moves, likely, conflicts = self._step(tangent, here, limits, allowed, likely, aims)
            values = self._values(self._clipped(here[:, self.partial] + steps))
            there, failures = self._completion.complete(
                here.detach() + moves, values, data, self.tol and self.tol / 100, tangent
            )
            moved = torch.ones(len(entries), dtype=torch.bool, device=y.device)
            moved[list(failures)] = False
            entries, there, likely = entries[moved], there[moved], likely[moved]
            y, limits = y.index_copy(0, entries, there), self._system.limits(there, x[entries])
            allowed = self._allowed(there, x[entries], limits, here[moved])
            before, self._violations[entries] = self._violations[entries], _worst(limits)
            self._feasible[entries] = (limits <= allowed).all(dim=1)
            is_hopeless = conflicts[moved] & (self._violations[entries] > _LEAST_PROGRESS * before)
            going = ~self._feasible[entries] & ~is_hopeless
            entries, limits, allowed, likely = entries[going], limits[going], allowed[going], likely[going]
            aims = z.new_zeros(len(entries), z.shape[1])
        return y

    def _first_aims(self, z: Tensor, pull: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the entries of the last completion that need a correction, and the steps to aim at."""
        aims, is_needed = z - self._clipped(z), ~self._feasible
        if pull is not None:
            aims, is_needed = aims + pull, is_needed | pull.any(dim=1)
        entries = (self.solved & is_needed).nonzero()[:, 0]
        return entries, aims[entries]

    @torch.no_grad()
    def _likely(self, limits: Tensor, allowed: Tensor, x: Tensor, pull: Tensor | None) -> Tensor:
        """Mark the limits on which a first correction may end. A pull tends to those that `start` is on."""
        if pull is not None:
            limits = limits.fmax(self._system.limits(like(self._start, limits)[None], x[:1]))
        return limits > -allowed

    @uncompiled
    def complete(self, z: Tensor, x: Tensor, start: Tensor | None = None) -> Tensor:
        """Return y as `forward` does, with z clipped to its bounds but no other correction."""
        return self._run_on(DC3Layer._uncorrected, z, x, start, None)

    def _uncorrected(self, z: Tensor, x: Tensor, start: Tensor | None, _pull: None) -> Tensor:
        return self._completed(self._clipped(z), x, start)[0]

    @uncompiled
    def loss(
        self, objective: Function, z: Tensor, x: Tensor, weight: float = 1.0, *, pull: Tensor | None = None
    ) -> Tensor:
        """For each entry: the objective after one correction, plus `weight` times half that one's square.

        The gradient passes straight through the correction, whose end counts as a constant. So the best z
        lies beyond the limits that bind, by 1 / `weight` of the objective's slope, and is corrected onto
        the optimum. A masked entry is drawn towards `start`.

        With a `pull`, that learns the way beyond the limits, and the best z is the optimum itself.
        """
        return self._run_on(partial(DC3Layer._loss, weight=weight), z, x, None, pull, objective)

    def _loss(
        self, z: Tensor, x: Tensor, _start: None, pull: Tensor | None, objective: Function, weight: float
    ) -> Tensor:
        start = like(self._start, z)
        with torch.no_grad():
            y, limits, allowed = self._completed(targets := self._clipped(z), x)
            assert self._completion is not None
            entries, aims = self._first_aims(z, pull)
            if len(entries):
                tangent = self._completion.tangent(y[entries], x[entries])
                limits, allowed = limits[entries], allowed[entries]
                likely = self._likely(limits, allowed, x, pull)
                steps, moves, *_ = self._step(tangent, y[entries], limits, allowed, likely, aims)
                targets, y = targets.index_add(0, entries, steps), y.index_add(0, entries, moves)
        downhill = z if pull is None else pull
        y, *_ = self._completed(
            targets + (downhill - downhill.detach()), x, y.where(self.solved[:, None], start)
        )
        solved = self.solved
        targets = torch.where(solved[:, None], targets, start[self.partial])
        moves = (z - targets)[None] if pull is None else torch.stack([z - targets, pull])
        distances = (moves / like(self.scale, z)).square().sum(dim=(0, 2))
        costs = objective(y[solved], x[solved])
        if costs.shape != distances[solved].shape:
            raise ModelError(f"objective must return one number for each entry, not {tuple(costs.shape)}")
        return z.new_zeros(len(z)).index_copy(0, solved.nonzero()[:, 0], costs) + weight / 2 * distances

    @without_autocast
    def _run_on(
        self,
        method: Callable[..., Tensor],
        z: Tensor,
        x: Tensor,
        start: Tensor | None,
        pull: Tensor | None,
        *functions: Function,
    ) -> Tensor:
        """Call a method on checked arguments. Under `vmap`, a copy of the layer takes all the calls."""
        z, x = self._checked(z, x, start, pull)
        pull = None if pull is None else pull.to(z.dtype)
        if not is_transformed():
            return method(self, z, x, start, pull, *functions)
        system, y = self._system, like(self._start, z).expand(len(z), -1)
        # Only the functions' results show whether vmap maps their parameters.
        results = (function(y, x) for function in (system.equalities, system.inequalities, *functions))
        calls = MappedCalls([z, x, start, pull, *results])
        try:
            if not calls:
                return method(self, z, x, start, pull, *functions)
            by_entry, z = partial(_by_entry, calls, calls.fold(x)), calls.fold(z)
            entries = torch.arange(len(z), dtype=torch.float64, device=z.device)[:, None]
            start, pull = (None if given is None else calls.fold(given) for given in (start, pull))
            found = method(self._with_functions(by_entry), z, entries, start, pull, *map(by_entry, functions))
            return calls.unfold(found)
        finally:
            self._calls = calls
            # A transform's tensors must not outlive it.
            self._violations = untransformed(Tensor.detach, self._violations)
            self._feasible = untransformed(Tensor.detach, self._feasible)

    def _with_functions(self, changed: Callable[[Function], Function]) -> DC3Layer:
        """Return a copy whose functions are changed. It records its statuses in this layer."""
        layer, system = copy.copy(self), self._system
        layer._completion = None
        layer._system = system._replace(
            equalities=changed(system.equalities), inequalities=changed(system.inequalities)
        )
        if self._jacobians is not None:
            first, second = (SparseJacobian(*each[:2], changed(each.values)) for each in self._jacobians)
            layer._jacobians = first, second
        return layer

    def _checked(
        self, z: Tensor, x: Tensor, start: Tensor | None, pull: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """In the wider of their types."""
        for name, given in ("z", z), ("x", x), ("start", start), ("pull", pull):
            if not isinstance(given, Tensor) and (given is not None or name in ("z", "x")):
                raise ModelError(
                    f"{name} must be a tensor, which the functions read by position, "
                    f"not {type(given).__name__}"
                )
        if z.ndim != 2 or z.shape[1] != len(self.partial) or not len(z) or x.shape[:1] != z.shape[:1]:
            raise ModelError(
                f"z must have the shape (batch, {len(self.partial)}), and x the same batch, "
                f"not {tuple(z.shape)} and {tuple(x.shape)}"
            )
        for name, given, width in ("start", start, len(self._start)), ("pull", pull, z.shape[1]):
            if given is not None and given.shape != (len(z), width):
                raise ModelError(f"{name} must have the shape {(len(z), width)}, not {tuple(given.shape)}")
        kind = torch.promote_types(z.dtype, x.dtype)
        refuse_half(kind)
        return z.to(kind), x.to(kind)

    def _clipped(self, z: Tensor) -> Tensor:
        return z.clamp(*like(self._box, z))

    @torch.no_grad()
    def _allowed(self, y: Tensor, x: Tensor, limits: Tensor, earlier: Tensor) -> Tensor:
        """By how much each limit may be broken. Entries that break none need no sizes, and get zeros."""
        if self.tol is not None:
            return limits.new_full((len(limits), 1), self.tol)
        assert self._completion is not None
        allowed = torch.zeros_like(limits)
        if len(entries := (limits > 0).any(dim=1).nonzero()[:, 0]):
            tangent = self._completion.tangent(y[entries], x[entries])
            # A variable that has just been moved to zero keeps the rounding of its earlier value.
            least = torch.finfo(y.dtype).eps ** 0.5 * np.abs(as_floats(earlier[entries]))
            terms = limit_sizes(tangent, y[entries], np.maximum(least, np.abs(self._start)), self.partial)
            tolerance = 1e-7 if y.dtype == torch.float64 else 1e-5
            allowed[entries] = like(allowed_misses(terms, tolerance, y.dtype), limits)
        return allowed

    def _values(self, z: Tensor) -> Tensor:
        held = like(self._start[self._system.given[len(self.partial) :]], z)
        return torch.hstack([z, held.expand(len(z), -1)])

    def _completed(self, z: Tensor, x: Tensor, start: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """y, the values of its limits, and by how much those may be broken."""
        shared = like(self._start, z).expand(len(z), -1)
        start = shared if start is None else start.detach().to(z)
        if self._completion is None:
            self._completion = self._prepared(shared[:1], x[:1].detach())
        values = self._values(z)
        start = start.index_copy(1, torch.as_tensor(self._system.given, device=z.device), values.detach())
        y, failures = self._completion.complete(start, values, x, self.tol and self.tol / 100)
        failed = torch.tensor(list(failures), dtype=torch.long, device=z.device)
        # A failed entry's zeros may be outside the functions' domain, and NaN would reach shared gradients.
        limits = self._system.limits(defined := y.index_copy(0, failed, shared[failed]), x)
        allowed = self._allowed(defined, x, limits, start)
        self._feasible = (limits <= allowed).all(dim=1).index_fill(0, failed, False)
        self._violations = _worst(limits).index_fill(0, failed, torch.inf)
        return (
            self._settled([y.index_fill(0, failed, 0.0)], failures, True, MappedCalls())[0],
            limits,
            allowed,
        )

    @torch.no_grad()
    def _prepared(self, start: Tensor, x: Tensor) -> DenseCompletion | SparseCompletion:
        system, size = self._system, start.shape[1]
        for name in "equalities", "inequalities":
            found = getattr(system, name)(start, x)
            if not isinstance(found, Tensor) or found.ndim != 2 or len(found) != 1:
                raise ModelError(f"{name} must return a tensor of the shape (batch, rows)")
        if (count := system.equalities(start, x).shape[1]) != size - len(system.given):
            raise ModelError(f"{count} equalities cannot complete {size - len(system.given)} variables")
        if self._jacobians is None:
            return DenseCompletion(system, size)
        return SparseCompletion(system, start, x, self._jacobians, system.limits(start, x).shape[1])

    def _step(
        self,
        tangent: CompletionTangent,
        y: Tensor,
        limits: Tensor,
        allowed: Tensor,
        likely: Tensor,
        aims: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The step of z nearest the `aims`, that of y, the limits that it ends on, and whether they conflict.

        A limit joins the `likely` ones when a trial step goes more than half way to it.
        """
        scale = like(self.scale, limits)
        lower, upper = (like(self._box, y)[:, None] - y[:, self.partial]) / scale
        entries, chosen = torch.arange(len(limits), device=limits.device), likely | (limits > 0)
        steps = limits.new_zeros(len(limits), len(scale))
        moves, binding = limits.new_zeros(len(limits), len(self._start)), torch.zeros_like(chosen)
        in_conflict, joining = torch.zeros_like(entries, dtype=torch.bool), chosen
        rows, room = limits.new_zeros(len(limits), 0, len(scale)), limits[:, :0]
        for _ in range(_MOST_ROUNDS):
            places = _packed(joining)
            rows = torch.hstack([rows, tangent.rows(entries, places) * scale])
            room = torch.hstack([room, torch.where(places >= 0, -limits.gather(1, places.clamp(min=0)), 1.0)])
            box = lower[entries], upper[entries]
            found, conflicts = _projected(aims[entries] / scale, rows, room, *box)
            if conflicts.any():
                descent = _descent(rows[conflicts], -room[conflicts])
                found = found.index_put((conflicts,), descent).clamp(*box)
            steps = steps.index_copy(0, entries, found * scale)
            moves[entries], changes = tangent.moves(entries, (found * scale).detach())
            after = limits.detach() + changes.detach()
            binding[entries], in_conflict[entries] = chosen & (after > -allowed), conflicts
            broken = ~chosen & (after > allowed / 2)
            if not (going := broken.any(dim=1) & ~conflicts).any():
                break
            joining = ~chosen & (after + changes.detach() > 0)
            entries, chosen, joining, limits, allowed, rows, room = (
                each[going] for each in (entries, chosen | joining, joining, limits, allowed, rows, room)
            )
        return steps, moves, binding, in_conflict


def _projected(*problems: Tensor) -> tuple[Tensor, Tensor]:
    """Return the points for the members of a `BoxedProblem`, and mark the entries that have none."""

    def solve(arrays: list[Floats], _: int) -> Solved:
        batch = boxed.BoxedProblem._make(arrays)
        codes, found = boxed.project(batch)
        return Solved(
            [found.d], failures_of(codes), lambda of_d, _: boxed.gradients(batch.rows, found, *of_d)
        )

    (points,), failures = implicit(solve, problems, len(problems[0]), problems[0].dtype)
    return points, torch.tensor([entry in failures for entry in range(len(points))], device=points.device)


def _by_entry(calls: MappedCalls, x: Tensor, function: Function) -> Function:
    """Return a function for some entries of the folded batch, which takes their numbers in place of x.

    Its parameters may differ between the calls, so each entry is evaluated in its own. Copies of the first
    entry fill the other places.
    """

    def of_entries(y: Tensor, numbers: Tensor) -> Tensor:
        entries = numbers[:, 0].long()
        if not len(entries):
            anywhere = calls.unfold(y.new_zeros(len(x), y.shape[1]))
            return calls.fold(function(anywhere, calls.unfold(x)))[:0].detach()
        rows = entries.new_zeros(len(x)).index_copy(0, entries, torch.arange(len(y), device=y.device))
        return calls.fold(function(calls.unfold(y[rows]), calls.unfold(x[entries[rows]])))[entries]

    return of_entries


def _none(y: Tensor, _: Tensor) -> Tensor:
    return y[:, :0]


def _places(partial: Any, labels: Axis) -> NDArray[Any]:
    """Return the places in y of variables that are given by their places or by their labels."""
    places = np.asarray(partial)
    if labels is None or isinstance(labels, range) or not places.ndim:
        return places
    named = {label: place for place, label in enumerate(labels)}
    given = list(partial) if isinstance(partial, Sequence) else places.tolist()
    if not all(isinstance(item, Hashable) and item in named for item in given):
        return places
    by_label = [named[item] for item in given]
    if by_label != given and set(given) <= set(range(len(labels))):
        raise ModelError(
            f"partial {given} could list either labels or places of y. Give start and the bounds as plain "
            "arrays, or label them with names"
        )
    return np.array(by_label, int)


def _vector(name: str, given: Any, labels: Axis, length: int, spare: Iterable[Hashable] = ()) -> Any:
    if (values := np.asarray(in_order(given, name, labels, spare=spare), float)).shape not in ((), (length,)):
        raise ModelError(f"{name} must be one number or {length}, not of the shape {values.shape}")
    return np.full(length, values)


def _worst(limits: Tensor) -> Tensor:
    return torch.nn.functional.pad(limits.detach(), (0, 1)).amax(dim=1).nan_to_num(torch.inf, torch.inf)


def _packed(mask: Tensor) -> Tensor:
    """The places that are marked in each row, padded with -1."""
    counts = mask.sum(dim=1, keepdim=True)
    used = torch.arange(max(1, int(counts.max())), device=mask.device) < counts
    return torch.full(used.shape, -1, device=mask.device).masked_scatter(used, mask.nonzero()[:, 1])


def _descent(rows: Tensor, excess: Tensor) -> Tensor:
    """Where the linearised limits conflict: the best step down the gradient of their squared violation."""
    rows = (rows * (excess > 0)[..., None]).nan_to_num(0.0, 0.0, 0.0)
    gradient = (rows * excess.nan_to_num(0.0, 0.0, 0.0)[..., None]).sum(dim=1)
    curvature = (rows @ gradient[..., None]).square().sum(dim=1)
    return -gradient * gradient.square().sum(dim=1, keepdim=True) / curvature.clamp(min=1e-30)
