"""What the check needs to know of a program, whichever solver or layer holds it."""

from typing import NamedTuple, Protocol, Self

from ..arrays import Bools, Floats, Ints
from ..comm import Communicator


class Program(Protocol):
    """The bounds of min f(x) with lower ≤ x ≤ upper and row_lower ≤ c(x) ≤ row_upper."""

    @property
    def comm(self) -> Communicator: ...
    @property
    def lower(self) -> Floats: ...
    @property
    def upper(self) -> Floats: ...
    @property
    def row_lower(self) -> Floats: ...
    @property
    def row_upper(self) -> Floats: ...


class Bounds(NamedTuple):
    """A `Program` that one rank holds."""

    lower: Floats
    upper: Floats
    row_lower: Floats
    row_upper: Floats

    @property
    def comm(self) -> Communicator:
        return Communicator()


class Evaluation(Protocol):
    """A program's functions at one x, as `Point` has them. Under MPI, every member is collective.

    Vectors may instead be matrices with a column for each of some independent programs of one size.
    """

    @property
    def nlp(self) -> Program: ...
    @property
    def x(self) -> Floats: ...
    @property
    def objective(self) -> float | Floats: ...
    @property
    def constraints(self) -> Floats: ...
    @property
    def gradient(self) -> Floats: ...

    def moved_to(self, x: Floats) -> Self:
        """The same program at another x."""

    def jacobian_transpose(self, y: Floats, absolute: bool = False) -> Floats:
        """Jᵀy, or |J|ᵀy."""

    def term_sizes(self, sizes: Floats) -> Floats:
        """|J| sizes: how large each row's terms are, for variables of these sizes."""


class JacobianEntries(NamedTuple):
    """This rank's entries of a Jacobian."""

    rows: Ints
    columns: Ints
    values: Floats
    #: Which entries are the same at every x.
    constant: Bools
