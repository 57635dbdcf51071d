"""What every solver takes and returns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from .arrays import Floats
from .comm import Communicator
from .nlp import BlockNLP, Point

if TYPE_CHECKING:
    from .monitor import Monitor

# Rounding leaves nothing to gain from a tighter tolerance.
_SMALLEST_TOL = 1e-15


class Status(StrEnum):
    """How a solve ended."""

    OPTIMAL = "optimal"
    #: No more progress was possible, within a looser tolerance of a KKT point.
    ACCEPTABLE = "acceptable"
    #: The callback asked to stop.
    STOPPED = "stopped"
    #: The feasible-path phase ended within the limits, and the solve did not go on to a KKT point.
    STALLED = "stalled"
    INTERRUPTED = "interrupted"
    ITERATION_LIMIT = "iteration_limit"
    TIME_LIMIT = "time_limit"
    INFEASIBLE = "infeasible"
    UNBOUNDED = "unbounded"
    EVALUATION_ERROR = "evaluation_error"
    FAILED = "failed"


SOLVED = (Status.OPTIMAL, Status.ACCEPTABLE)
#: Outcomes that another start may improve on.
SETBACKS = (Status.FAILED, Status.INFEASIBLE, Status.EVALUATION_ERROR)


class Iteration(NamedTuple):
    """One iterate, and the step that led to it. A figure that its phase does not have is None."""

    number: int
    #: "reduced", "interior", "restoration", "ipopt", "benders" or "schwarz".
    phase: str
    objective: float
    #: The largest excess over a constraint or a bound.
    violation: float
    seconds: float
    #: The scaled error in the gradient of the Lagrangian.
    dual_error: float | None = None
    barrier: float | None = None
    #: What was added to the Hessian's diagonal.
    regularisation: float | None = None
    step_length: float | None = None
    #: "explicit", "lbfgs" or "clustering".
    method: str | None = None
    krylov_iterations: int = 0
    #: The share of the blocks that the clustering preconditioner left out.
    compression: float | None = None
    #: No feasible point has a lower objective.
    bound: float | None = None
    #: By how many nodes the subdomains are widened.
    overlap: int | None = None


class Measured(NamedTuple):
    """What a `Monitor` needs of an iterate that is no `Point`."""

    x: Floats
    objective: float
    violation: float


#: Sees each iterate with its variables.
Callback = Callable[[Iteration, Floats], bool | None]


@dataclass(frozen=True)
class Result:
    """The last iterate. The multipliers y belong to the Lagrangian f + yᵀc."""

    status: Status
    x: Floats
    multipliers: Floats
    iterations: int = 0
    detail: str = ""
    bound: float | None = None
    #: What this kind of solver can reuse for the same structure with other numbers.
    analysis: object = None
    #: Whether the solver has seen that the curvature at x is that of a minimum. If not, that is checked.
    is_minimum: bool = False

    def checked(self, nlp: BlockNLP) -> Result:
        """Iterates that run away from the feasible set do not show that the model is unbounded."""
        if self.status is Status.UNBOUNDED and not Point(nlp, self.x).is_near_feasible_for_its_size():
            return replace(self, status=Status.FAILED, detail="the variables grew without becoming feasible")
        return self


class BaseSolver:
    """What all solvers share: their limits, and the ranks that they run on."""

    def __init__(self, max_iter: float = math.inf, time_limit: float | None = None) -> None:
        if not max_iter >= 0:
            raise ValueError(f"max_iter must be zero or more, not {max_iter!r}")
        if time_limit is not None and not time_limit >= 0:
            raise ValueError(f"time_limit must be a number of seconds, zero or more, not {time_limit!r}")
        #: Over all phases.
        self.max_iter = max_iter
        self.time_limit = math.inf if time_limit is None else time_limit

    def communicator(self) -> Communicator:
        """The ranks over which the work is to be spread. By default, each solves the whole by itself."""
        return Communicator()


class ParallelSolver(BaseSolver):
    """A solver with a tolerance, which spreads its work over the ranks of an MPI communicator."""

    def __init__(self, max_iter: float, time_limit: float | None, tol: float, comm: Any) -> None:
        super().__init__(max_iter, time_limit)
        if not 0 < tol < 1:
            raise ValueError(f"tol must lie between 0 and 1, not {tol!r}")
        if comm is not None and not (hasattr(comm, "Allreduce") and comm):
            raise ValueError(f"comm must be an mpi4py communicator that this rank is in, not {comm!r}")
        self.tol, self.comm = tol, comm

    def communicator(self) -> Communicator:
        return Communicator.world() if self.comm is None else Communicator(self.comm)


class Solver(BaseSolver, ABC):
    """The base class of solvers for nonlinear programs. A subclass needs only `solve`.

    Args:
        max_iter: The most iterations, which `Monitor.report` enforces.
        time_limit: The most seconds, likewise.
    """

    #: Whether to start with the feasible-path phase where the blocks are simulations.
    reduced_start = False
    #: Whether to end, as "stalled", once that phase slows down. Nothing is then prepared for Newton steps.
    reduced_only = False
    #: Set for a start that is near a solution already. That phase then holds the limits firmly from its first
    #: step, and draws them in by this share of their scales.
    firm_margin: float | None = None
    #: Cleared where a penalty on all the variables rules out plateaus, which spares the search beyond them.
    leaves_plateaus = True
    #: The accuracy to aim for. If an answer fails the check, a copy with a smaller one goes on from there.
    tol = 1e-8

    def tightened(self, factor: float) -> Self:
        """A copy whose tolerance is this one's times the factor."""
        if factor == 1:
            return self
        twin = copy(self)
        twin.tol = max(factor * self.tol, min(self.tol, _SMALLEST_TOL))
        return twin

    @abstractmethod
    def solve(self, nlp: BlockNLP, monitor: Monitor) -> Result:
        """Minimise the NLP, and pass each iterate to `monitor.report`. `ModelGraph.solve` calls this."""
