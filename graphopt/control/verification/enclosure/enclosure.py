"""Encloses a recorded function, and with it any unknowns that equations determine."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from ....solvers.arrays import Floats
from .builder import Builder, Value
from .forms import needed_rows
from .program import Program
from .rounding import UPWARD
from .tidying import collect_products
from .zonotopes import Zonotopes

# Slopes are read from a tube of this width, relative to the unknowns. Krawczyk's test begins with it too.
_FIRST_WIDTH = 1e-9
_NEWTON_STEPS = 40  # halved ones included. Krawczyk's test judges the result, converged or not
_NEWTON_TOLERANCE = 1e-6  # on a step, relative to the unknowns. Krawczyk's test takes further steps.
_INFLATION = 1.25  # the next tube's width, as a multiple of the last one's image
_KRAWCZYK_PASSES = 10  # after which the result counts as undefined
# At most so many more Newton steps follow, each of which narrows the enclosure by less than the last.
_NARROWINGS = 3
_NOTABLE_SPREAD = 0.03  # they end once the enclosure's own error is below this share of each radius


class Enclosure:
    """From sets of a builder's inputs to sets that hold some of its values.

    If the builder has unknowns, a result that is defined holds the values at *some* solution of the
    equations, for each point of the given set. It is for the caller to show that no other one matters.
    """

    def __init__(self, builder: Builder, outputs: Iterable[Value | float], jumps: bool = True) -> None:
        """This tidies the builder, so nothing more may be recorded on it afterwards.

        Without `jumps`, a result is defined only on sets where the function is continuous.
        """
        self.output_rows = [builder.row_of(value) for value in outputs]
        self.atoms, self.input_rows = builder.atoms, builder.input_rows
        self.unknown_rows = list(builder.unknowns)
        self.equation_rows = [builder.equations[row] for row in self.unknown_rows]
        guesses = [unknown.guess for unknown in builder.unknowns.values()]
        self.unknown_scales = np.array([unknown.scale for unknown in builder.unknowns.values()])
        wanted = [*self.output_rows, *self.equation_rows, *guesses]
        while collect_products(self.atoms, needed_rows(self.atoms, wanted), set(wanted)):
            pass
        self.n_rows = len(needed_rows(self.atoms, wanted))
        if not self.unknown_rows:
            self._first = Program(self.atoms, self.input_rows, self.output_rows, jumps)
            return

        late, carried = set(self.unknown_rows), set(wanted)
        for row in needed_rows(self.atoms, wanted):
            if not late.isdisjoint(read := self.atoms[row].rows_read):
                late.add(row)
                carried.update(read)
        early = sorted(carried - late)
        self._guesses = np.searchsorted(early, guesses)
        self._first = Program(self.atoms, self.input_rows, early, jumps)
        # Equations that jump may have no solution.
        self._residuals = Program(self.atoms, early + self.unknown_rows, self.equation_rows, jumps=False)
        self._last = Program(self.atoms, early + self.unknown_rows, self.output_rows, jumps)

    def __call__(self, sets: Zonotopes) -> Zonotopes:
        """Enclose the outputs. They have the symbols of the inputs first, and then new ones."""
        known = self._first(sets)
        if not self.unknown_rows:
            return known
        return self._last(Zonotopes.joined(known, self._solved(known)))

    def work(self, n_symbols: int) -> float:
        """Estimate the work for one set that comes with so many symbols."""
        if not self.unknown_rows:
            return self._first.work(n_symbols)
        solving = self._residuals.work(n_symbols) + self._residuals.dense_work(
            len(self.unknown_scales), n_symbols
        )
        return self._first.work(n_symbols) + self.n_sweeps * solving + self._last.work(n_symbols)

    @cached_property
    def n_sweeps(self) -> int:
        """About how many passes over a program a call takes."""
        return 14 if self.unknown_rows else 1

    def _newton_step(self, known: Zonotopes, axis: Zonotopes, width: Floats) -> Zonotopes:
        """Return the image of the tube `axis ± width`, with the known symbols and then new ones.

        The step undoes almost all dependence on the axis's other symbols, and on the place across the tube.
        """
        old, end, n = known.n_symbols, axis.n_symbols + len(self.unknown_scales), len(self.unknown_scales)
        generators = np.concatenate([axis.generators, width[:, :, None] * np.eye(n)], axis=2)
        tube = Zonotopes.of(axis.center, generators, axis.error)
        residuals = self._residuals(Zonotopes.joined(known, tube))
        inverse = inverses(residuals.generators[:, :, end - n : end] / width[:, None, :])
        return tube.plus(residuals.mapped(-inverse)).without(slice(old, end))

    def _roots(self, known: Zonotopes) -> Floats:
        """Solve the equations at each set's center by Newton's method, and halve a step that does harm."""
        points = Zonotopes.box(known.center, known.center)
        best = trial = known.center[:, self._guesses]
        shortest = np.full(len(best), np.inf)
        for _ in range(_NEWTON_STEPS):
            sizes = self.unknown_scales + np.abs(trial)
            reached = self._newton_step(points, Zonotopes.box(trial, trial), _FIRST_WIDTH * sizes).center
            length = (np.abs(reached - trial) / self.unknown_scales).max(axis=1)
            is_close = (np.abs(reached - trial) < _NEWTON_TOLERANCE * sizes).all(axis=1)
            is_better = (length < shortest) | is_close
            best, shortest = np.where(is_better[:, None], trial, best), np.fmin(length, shortest)
            trial = np.where(is_better[:, None], reached, (best + trial) / 2)
            if (is_close | np.isinf(shortest)).all():
                break
        return trial

    def _solved(self, known: Zonotopes) -> Zonotopes:
        """By Krawczyk's test: if a Newton step maps a tube into its own interior, it holds a solution.

        The tube's axis follows the known symbols linearly.
        """
        center, old = self._roots(known), known.n_symbols
        width = least = _FIRST_WIDTH * (self.unknown_scales + np.abs(center))
        axis = Zonotopes.of(center, np.zeros((*center.shape, old)), np.zeros_like(center))
        for attempt in range(_KRAWCZYK_PASSES):
            image = self._newton_step(known, axis, width)
            along = image.generators[:, :, :old]
            spread = _spread(image, old)
            moved = np.abs(image.center - axis.center) + np.abs(along - axis.generators).sum(axis=2)
            inside = ((spread + moved) * UPWARD < width).all(axis=1)
            if (inside | ~image.defined).all():
                break
            # The first pass only finds the axis.
            wider = least + _INFLATION * (spread + moved * (attempt > 0))
            axis.center[~inside], axis.generators[~inside] = image.center[~inside], along[~inside]
            width = np.where(inside[:, None], width, wider)
        return self._narrowed(known, image.where(inside), least)

    def _narrowed(self, known: Zonotopes, solutions: Zonotopes, width: Floats) -> Zonotopes:
        """A Newton step keeps a solution where it is, and now sees how the unknowns' errors go together."""
        for _ in range(_NARROWINGS):
            spread = _spread(solutions, known.n_symbols)
            if not (spread > _NOTABLE_SPREAD * solutions.radius + 2 * width).any():
                break
            solutions = self._newton_step(known, solutions, width)
        return solutions


def _spread(image: Zonotopes, n_known: int) -> Floats:
    """Return the part of each entry's radius that the known symbols do not explain."""
    return np.asarray(image.error + np.abs(image.generators[:, :, n_known:]).sum(axis=2))


def inverses(matrices: Floats) -> Floats:
    """Invert each matrix. One that is singular or not finite gives NaN."""
    usable = np.isfinite(np.linalg.slogdet(matrices)[1])[..., None, None]
    return np.where(usable, np.linalg.inv(np.where(usable, matrices, np.eye(matrices.shape[-1]))), np.nan)
