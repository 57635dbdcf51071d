"""Solves a bound graph for many inputs on all cores, as far as its shortcut can."""

import numpy as np

from ...solvers.arrays import Bools, Floats
from ...solvers.threads import in_threads, pieces, thread_count
from .shortcut import KERNEL, SOLVED, Shortcut

# A cold solve takes about this long for each number in its state.
_SECONDS_A_NUMBER = 5e-7


def is_worth_twins(shortcut: Shortcut, count: int) -> bool:
    """For so many solves. It goes by sizes alone, so that no answer depends on the number of threads."""
    return shortcut.suits_threads() and len(_pieces(shortcut, count)) > 1


def _pieces(shortcut: Shortcut, count: int) -> list[slice]:
    return pieces(count, count * len(shortcut.table.state) * _SECONDS_A_NUMBER)


class Twins:
    """Copies of a shortcut, one for each thread. No solve of theirs affects another."""

    def __init__(self, original: Shortcut) -> None:
        self._original, self._solver = original, original.solver
        self._idle: list[Shortcut] = []

    def are_copies_of(self, shortcut: Shortcut) -> bool:
        """They no longer are once it has taken over from another full solve."""
        return shortcut.solver is self._solver

    def solve(self, numbers: Floats, outputs: Floats, is_warm: bool) -> Bools:
        """Solve from each row of a table's numbers, and overwrite it and that row of the outputs.

        Returns:
            Which rows are solved. The others are left as they were.
        """
        is_solved, parts = np.zeros(len(numbers), bool), _pieces(self._original, len(numbers))
        while len(self._idle) < min(thread_count(), len(parts)):
            self._idle.append(self._original.twin())

        def solve_piece(piece: slice) -> None:
            twin = self._idle.pop()
            twin.is_warm, twin.table.guesses[:] = is_warm, self._original.table.guesses
            own, results = twin.table.numbers, twin.table.output_evaluator.results
            for row in range(piece.start, piece.stop):
                own[:] = numbers[row]
                outcome = KERNEL.run(twin.address)
                if not twin.solver.is_as_new():
                    # Other pivots would round differently for the rows that happen to follow.
                    twin.renew()
                elif outcome == SOLVED:
                    numbers[row], outputs[row], is_solved[row] = own, results, True
            self._idle.append(twin)

        list(in_threads(solve_piece, parts))
        return is_solved
