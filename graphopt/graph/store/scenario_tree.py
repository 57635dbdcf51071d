"""Sets of scenarios that descend from other sets, as the stages of a scenario tree do."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from pyomo.core.base.componentuid import ComponentUID

from ...errors import ModelError
from ...io.labels import Axis, Labelled
from ...solvers.arrays import Floats, Ints

if TYPE_CHECKING:
    from .scenarios import Scenarios


class TreeVariable(NamedTuple):
    """A scalar variable that each scenario of a set has, and that their descendants are linked to."""

    owner: Scenarios
    name: ComponentUID

    def on(self, model: Any) -> Any:
        """Return the variable in the model of one of the owner's scenarios."""
        if (variable := self.name.find_component_on(model)) is None:
            raise ModelError(f"A scenario of {self.owner.name} lacks {self.name}, which a link needs")
        return variable


def ancestors(scenarios: Scenarios, numbers: Ints, above: Scenarios) -> Ints:
    """Return the numbers of the scenarios in an earlier set that some scenarios descend from."""
    for each in scenarios.lineage:
        if each is above:
            break
        numbers = each.parents[numbers]
    return numbers


def leaf_counts(sets: Iterable[Scenarios]) -> dict[Scenarios, Floats]:
    """Count the leaves that descend from each scenario of each set. A leaf counts itself."""
    counts: dict[Scenarios, Floats] = {each: np.zeros(len(each)) for each in sets}
    for each in sorted(counts, key=lambda each: -len(each.lineage)):
        counts[each] = np.maximum(counts[each], 1.0)
        if each.parent is not None:
            counts[each.parent] += np.bincount(each.parents, counts[each], len(each.parent))
    return counts


def parent_among(linked: Iterable[Scenarios], name: str) -> Scenarios | None:
    """Return the latest of the sets that a new set is linked to. The others must be its ancestors."""
    linked = list(linked)
    parent = max(linked, key=lambda each: len(each.lineage), default=None)
    for other in linked:
        if parent is not None and other not in parent.lineage:
            raise ModelError(
                f"{name} is linked to both {parent.name} and {other.name}, "
                "but neither of those descends from the other"
            )
    return parent


def parent_numbers(parents: Any, parent: Scenarios | None, name: str, count: int, labels: Axis) -> Ints:
    """Return the user's `parents` as checked numbers, in the order of the new set's `labels`."""
    if parent is None:
        if parents is not None:
            raise ModelError(f'{name} has parents, so it needs a link to their set, such as days["level"]')
        return np.empty(0, int)
    if parents is None:
        raise ModelError(
            f"{name} is linked to the scenarios {parent.name}. "
            "Give `parents`, with the number of each new scenario's parent among those"
        )
    what = f"The parents of {name}"
    given = Labelled.of(parents, what).ordered(what, labels).values
    if given.shape != (count,):
        raise ModelError(f"{what} have the shape {given.shape}, and need one entry for each of {count}")
    if given.dtype.kind in "iuf":
        is_known = (given >= 0) & (given < len(parent)) & (given == given.round())
        numbers = np.where(is_known, given, -1).astype(int)
    else:
        places = {label: number for number, label in enumerate(parent.labels or ())}
        numbers = np.array([places.get(label, -1) for label in given.tolist()])
    if (numbers < 0).any():
        first = int((numbers < 0).argmax())
        raise ModelError(
            f"The parent of {name}[{first}] is {given.tolist()[first]!r}, which is neither a label of "
            f"{parent.name} nor one of its numbers, 0 to {len(parent) - 1}"
        )
    numbers.flags.writeable = False
    return numbers
