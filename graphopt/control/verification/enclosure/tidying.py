"""Collects products that share a factor: u·a − u·b becomes u·(a − b).

That is one remainder in place of two, and never a wider one. It is done only where the products always occur
together and in the same ratio, since otherwise their errors could no longer cancel between the places of use.
"""

from collections import defaultdict
from fractions import Fraction
from typing import Any, cast

from .forms import Atom, Form
from .kernel import PRODUCT

#: For a row: each atom and operand that reads it, with the coefficient there.
_Uses = dict[int, list[tuple[int, int, Fraction]]]


def collect_products(atoms: list[Atom], rows: list[int], outputs: set[int]) -> bool:
    """Merge products among these rows in place, and return whether any were. Outputs keep their values."""
    uses: _Uses = defaultdict(list)
    fixed = set(outputs)
    for row in rows:
        for place, operand in enumerate(atoms[row].operands):
            if isinstance(operand, Form):
                for source, (value, _) in operand.coefficients.items():
                    uses[source].append((row, place, value))
            else:
                fixed.update(operand.rows.tolist())

    groups: dict[Any, list[tuple[int, int]]] = defaultdict(list)
    for row in rows:
        if atoms[row].kind == PRODUCT and row not in fixed and all(value for *_, value in uses[row]):
            first = uses[row][0][2]
            pattern = tuple(
                (user, place, (value / first).as_integer_ratio()) for user, place, value in uses[row]
            )
            for side, factor in enumerate(_factors(atoms[row])):
                groups[pattern, factor.direction].append((row, side))

    # A merge changes the uses of the rows about it, so those wait for the next pass.
    changed: set[int] = set()
    for members in sorted(groups.values(), key=len, reverse=True):
        members = list(dict(members).items())
        if len(members) > 1 and changed.isdisjoint(row for row, _ in members):
            for row, _ in members:
                changed.update([row, *atoms[row].rows_read, *(user for user, _, _ in uses[row])])
            _merge(atoms, members, uses)
    return bool(changed)


def _factors(atom: Atom) -> tuple[Form, Form]:
    return cast(tuple[Form, Form], atom.operands)


def _merge(atoms: list[Atom], members: list[tuple[int, int]], uses: _Uses) -> None:
    """The last product takes the place of all. Each is given with the side of its shared factor."""
    last, last_side = members[-1]
    shared, others, rest = _factors(atoms[last])[last_side], [], []
    for row, side in members:
        factors, weight = _factors(atoms[row]), uses[row][0][2] / uses[last][0][2]
        scale, constant = factors[side].in_terms_of(shared)
        others.append(factors[1 - side].scaled(weight * scale))
        if constant:
            rest.append(factors[1 - side].scaled(weight * constant))
    atoms[last].operands = shared, Form.sum(others)
    dropped = {row for row, _ in members[:-1]}
    for user, place, value in uses[last]:
        operands = list(atoms[user].operands)
        old = cast(Form, operands[place])
        kept = Form(
            {row: pair for row, pair in old.coefficients.items() if row not in dropped}, old.operations
        )
        operands[place] = Form.sum([kept, *(part.scaled(value) for part in rest)])
        atoms[user].operands = tuple(operands)
