"""A diagnosis in a few sentences, for the error of a failed solve."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from ...compile.reading.read import Source
from ...errors import ModelError, SolveError
from ...solvers.arrays import Bools, Ints
from ...solvers.reduced.lifting import is_too_large_for_newton
from .findings import Diagnosis
from .incidence import OVER, Incidence
from .limits import Breaches, GraphLimits, fixed_quantities
from .relaxation import Budget, count_of, total

# The search for limits, and that for scenarios, each get this many iterations and twice the failed solve's.
_LEAST_ITERATIONS = 300
# The message of an error should not take longer than a solve.
_MOST_ITERATIONS = 1000
# Pyomo's partition runs in Python, and takes about a second for this many entries.
_MOST_ENTRIES = 100_000
#: A message names this many components of a kind, and counts the rest.
MOST_NAMED = 3
# A message names so many scenarios, and counts the rest.
_MOST_SCENARIOS = 10
#: The words for each side of a `Breaches`.
_SIDES = {"lower": "lower limit", "upper": "upper limit", "equal": "right-hand side"}


def advice(diagnosis: Diagnosis, failed_iterations: int, deadline: float) -> str:
    """Return sentences that say what to change, or "" if bounded work shows nothing. It is collective.

    Args:
        diagnosis: That of the failed solve.
        failed_iterations: The number of iterations that it took.
        deadline: When to give up, by `clock.now`.
    """
    iterations = min(_LEAST_ITERATIONS + 2 * failed_iterations, _MOST_ITERATIONS)
    graph, sentences, blames_equations = diagnosis.graph, [], True
    if graph.comm.any(
        is_too_large_for_newton([(each.arrays.structure.model, each.arrays.lanes) for each in graph.sources])
    ):
        return ""
    # A solve may also fail at a feasible point, and no limit is then to blame.
    if count_of(graph, diagnosis.violations()):
        with suppress(SolveError, ModelError):
            relaxation = diagnosis.relaxation(Budget(iterations, deadline))
            if not count_of(graph, relaxation):
                return "A search with no objective found a feasible point, so try other starting values."
            sentences.append(f"It becomes feasible with {_changes(graph, relaxation)}.")
            blames_equations = graph.comm.any(any("equal" in each.sides for each in relaxation))
            if graph.comm.any(bool(graph.groups)):
                sentences += _scenarios(diagnosis.infeasible_scenarios(Budget(iterations, deadline)))
    if blames_equations and (incidence := Incidence(graph)).size <= _MOST_ENTRIES:
        sentences += _surplus(graph, incidence.marks())
    return " ".join(sentences)


def in_words(named: Sequence[str], count: int) -> str:
    """List the names that are shown of `count` things, as in "a, b and 7 more"."""
    *firsts, last = [*named, f"{count - len(named):,} more"] if count > len(named) else named
    return f"{', '.join(firsts)} and {last}" if firsts else last


def _describe(source: Source, quantity: int, lane: int) -> str:
    n = len(source.variables)
    return source.describe(source.variables[quantity] if quantity < n else source.rows[quantity - n], lane)


def _changes(graph: GraphLimits, relaxation: list[Breaches]) -> str:
    """Say which limits move, and from where to where, the largest changes first."""

    def largest(source: Source, found: Breaches) -> Iterator[tuple[float, str]]:
        for at in np.argsort(-found.shares, kind="stable")[:MOST_NAMED].tolist():
            limit = (
                f"{_SIDES[found.sides[at]]} of the {_describe(source, found.quantities[at], found.lanes[at])}"
            )
            yield (
                -found.shares[at],
                f"the {limit} moved from {found.limits[at]:.6g} to {found.values[at]:.6g}",
            )

    own = [item for pair in zip(graph.sources, relaxation, strict=True) for item in largest(*pair)]
    return _first_of_all_ranks(graph, own, [len(each.shares) for each in relaxation])


def _first_of_all_ranks(graph: GraphLimits, own: list[tuple[float, str]], counts: list[float]) -> str:
    """List the texts that have the least keys. Every rank has those of the nodes, which are named once."""
    keys = {text: key for part in graph.comm.gather(own) for key, text in part}
    first = sorted(keys, key=keys.__getitem__)[:MOST_NAMED]
    return in_words(first, int(total(graph, counts))) if first else ""


def _scenarios(by_set: dict[str, Ints]) -> Iterator[str]:
    """Yield a sentence on the scenarios to leave out, if there are any."""
    names = [f"{name}[{number}]" for name, numbers in by_set.items() for number in numbers[:_MOST_SCENARIOS]]
    if count := sum(map(len, by_set.values())):
        kind = "scenario" if count == 1 else "scenarios"
        yield f"Or else leave out the {kind} {in_words(names[:_MOST_SCENARIOS], count)}."


def _surplus(graph: GraphLimits, marks: list[Ints]) -> Iterator[str]:
    """Yield sentences on the over-determined equations and their fixed variables, if there are any."""

    def listed(wanted: list[Bools]) -> str:
        """List the wanted quantities that are over-determined: the nodes' first, then the scenarios'."""
        own, counts = [], []
        numbers = [*(group.scenarios for group in graph.groups), np.array([-1])]
        for source, scenarios, matrix, flags in zip(graph.sources, numbers, marks, wanted, strict=True):
            places = np.argwhere(((matrix == OVER) & flags).T)
            for lane, quantity in places[:MOST_NAMED].tolist():
                own.append((float(scenarios[lane]), f"the {_describe(source, quantity, lane)}"))
            counts.append(float(len(places)))
        return _first_of_all_ranks(graph, own, counts)

    pairs = zip(graph.sources, marks, strict=True)
    if equations := listed(
        [np.arange(len(each))[:, None] >= len(source.variables) for source, each in pairs]
    ):
        yield f"These equations outnumber their free variables: {equations}."
        if fixed := listed([fixed_quantities(source.arrays) for source in graph.sources]):
            yield f"Drop one of them, or free one of these: {fixed}."
