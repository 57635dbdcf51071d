"""What a Pyomo block holds."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import pyomo.environ as pyo
from pyomo.core.base.block import ScalarBlock
from pyomo.core.base.component import ActiveComponent
from pyomo.dae import DerivativeVar, Integral
from pyomo.dae.misc import block_fully_discretized

from ...errors import ModelError
from ..callbacks.grey_boxes import is_grey_box, rows_of


class Holder(ScalarBlock):  # type: ignore[misc]
    """A block that owns the variables and blocks that its references point to."""


class Contents:
    """A block's own variables and mutable parameters, and its active components of other kinds, as lists."""

    __slots__ = ("constraints", "objectives", "others", "parameters", "suffixes", "variables")

    def __init__(self, block: Any) -> None:
        self.variables: list[Any] = []
        self.constraints: list[Any] = []
        self.objectives: list[Any] = []
        #: The lists above have scalar members, and those from here on have whole components.
        self.parameters: list[Any] = []
        self.suffixes: list[Any] = []
        #: What no nonlinear program can hold, such as SOS constraints and disjunctions.
        self.others: list[Any] = []
        if self._collect(block, active=True, owned=True):
            # A reference can show a row twice.
            self.constraints, self.objectives = (
                list({id(row): row for row in rows}.values()) for rows in (self.constraints, self.objectives)
            )

    def _collect(self, block: Any, active: bool, owned: bool) -> bool:
        """List the components of a block and of those in it. Return whether a reference was followed.

        Args:
            block: The block.
            active: Whether all the blocks above it are active. If not, its rows do not count.
            owned: False if it was reached through a reference, which lends rows but not variables.
        """
        active, followed = active and block.active, False
        for component in block.component_map().values():
            role = _role(component.ctype)
            if role == "variables":
                if owned and not component.is_indexed():
                    self.variables.append(component)
                elif owned and (not component.is_reference() or isinstance(block, Holder)):
                    self.variables += component.values()
            elif role == "constraints" or role == "objectives":
                rows = self.constraints if role == "constraints" else self.objectives
                if active and component.is_indexed():
                    rows += [row for row in component.values() if row.active]
                    followed |= component.is_reference()
                elif active and len(component) and component.active:
                    rows.append(component)
            elif role == "parameters":
                if component.mutable:
                    self.parameters.append(component)
            elif role == "suffixes":
                if active and component.active:
                    self.suffixes.append(component)
            elif role is not None and not (role == "undiscretised" and _is_complete_integral(component)):
                if role == "undiscretised" and owned and isinstance(component, pyo.Var):
                    self.variables += component.values()
                if active and (role == "undiscretised" or (role == "others" and _is_active(component))):
                    self.others.append(component)
                if isinstance(component, pyo.Block):
                    lent = component.is_reference() and not isinstance(block, Holder)
                    followed |= component.is_reference()
                    for child in component.values():
                        followed |= self._collect(child, active, owned and not lent)
                        if role == "grey boxes" and active and child.active:
                            self._add_grey_box(child)
        return followed

    def _add_grey_box(self, block: Any) -> None:
        rows = rows_of(block)
        self.constraints += [row for row in rows.constraints if row.active]
        self.objectives += [row for row in rows.objectives if row.active]


def _is_active(component: Any) -> bool:
    return isinstance(component, ActiveComponent) and bool(component.active)


def _is_complete_integral(component: Any) -> bool:
    """Return whether this is an `Integral` that was declared after the discretisation.

    Such a one keeps its type, though it already sums over all the points.
    """
    return (
        component.ctype is Integral
        and "scheme" in component.get_continuousset().get_discretization_info()
        and bool(block_fully_discretized(component.parent_block()))
    )


@cache
def _role(ctype: type) -> str | None:
    """Say which list a type of component belongs in, or None if a solve ignores it."""
    # Discretising gives these two the types of a variable and of an expression.
    if ctype in (DerivativeVar, Integral):
        return "undiscretised"
    if issubclass(ctype, pyo.Var):
        return "variables"
    if is_grey_box(ctype):
        return "grey boxes"
    roles = {pyo.Constraint: "constraints", pyo.Objective: "objectives", pyo.Param: "parameters"}
    roles |= {pyo.Suffix: "suffixes", pyo.Block: "blocks"}
    return roles.get(ctype, "others" if issubclass(ctype, ActiveComponent) else None)


def refuse(others: Iterable[Any], allowed: tuple[Any, ...] = ()) -> None:
    """Raise `ModelError` for the first of a block's `others` whose type is not allowed."""
    for component in others:
        if _role(component.ctype) == "undiscretised":
            raise ModelError(
                f"{component.name} has not been discretised. "
                "Apply dae.collocation or dae.finite_difference to its model."
            )
        if component.ctype not in allowed:
            raise ModelError(
                f"{component.name} is a {component.ctype.__name__}, which a nonlinear program cannot hold. "
                "Transform it into constraints, or solve graph.flatten(copy=True) with a solver for it."
            )
