"""What a verbose solve prints."""

from typing import TextIO

from ...solvers import Iteration
from ..results.solution import Solution

#: For each field of an iteration: its heading, width and format.
_COLUMNS = {
    "number": ("iter", 4, "d"),
    "phase": ("phase", 11, "s"),
    "objective": ("objective", 15, ".8e"),
    "violation": ("violation", 9, ".2e"),
    "dual_error": ("dual err", 8, ".2e"),
    "barrier": ("barrier", 7, ".1e"),
    "regularisation": ("regul.", 7, ".1e"),
    "step_length": ("step", 7, ".1e"),
    "method": ("method", 10, "s"),
    "krylov_iterations": ("Krylov", 6, "d"),
    "compression": ("compr.", 6, ".1%"),
    "seconds": ("seconds", 8, ".3f"),
}
_COMMON = "number", "phase", "seconds", "objective", "violation"
_OWN_COLUMNS = {
    "benders": {"bound": ("bound", 15, ".8e")},
    "schwarz": {"dual_error": _COLUMNS["dual_error"], "overlap": ("overlap", 7, "d")},
}
# A heading then stays in sight in an ordinary terminal.
_LINES_PER_HEADING = 25


def print_iteration(iteration: Iteration, line: int, stream: TextIO | None = None) -> None:
    """Print one line of the log, with a heading above it from time to time."""
    own = _OWN_COLUMNS.get(iteration.phase)
    columns = _COLUMNS if own is None else {field: _COLUMNS[field] for field in _COMMON} | own
    if line % _LINES_PER_HEADING == 0:
        print(*(heading.rjust(width) for heading, width, _ in columns.values()), file=stream)
    cells = ((getattr(iteration, field), width, style) for field, (_, width, style) in columns.items())
    print(
        *(("-" if value is None else format(value, style)).rjust(width) for value, width, style in cells),
        file=stream,
        flush=True,
    )


def print_summary(solution: Solution, stream: TextIO | None = None) -> None:
    """Print how the solve ended, and where its time went."""
    total = sum(solution.timings.values())
    print(
        f"\n{solution.status}: objective {solution.objective:.10g} after {solution.iterations} iterations",
        file=stream,
    )
    for task, seconds in sorted(solution.timings.items(), key=lambda item: -item[1]):
        print(f"{task:>16} {seconds:9.3f} s {seconds / total:5.0%}", file=stream)
    print(f"{'total':>16} {total:9.3f} s", file=stream, flush=True)
