"""What `train` returns."""

from dataclasses import dataclass, field
from functools import cached_property

from ...graph import ModelGraph, Solution
from ...solvers import Status
from ...solvers.arrays import Floats
from ..model.problem import ControlProblem
from ..policy.controller import Controller
from ..verification import Verdict
from ..verification.long_run import long_run
from .diagnosis import Diagnosis
from .smoothing import Smoothing


@dataclass(frozen=True, eq=False)
class TrainingResult:
    """A trained controller, with its verdict and an account of the run."""

    controller: Controller
    #: The mean cost and the largest violation in a fresh simulation from the training starts.
    cost: float
    violation: float
    feasible: bool
    #: How training ended: "optimal", "stopped", "time_limit", "interrupted", ...
    status: Status
    verdict: Verdict
    #: For a controller that verification found violated: which of its failing starts could be saved.
    diagnosis: Diagnosis | None
    #: As it was trained: with its box widened to the starts, and with any terminal law derived.
    problem: ControlProblem
    starts: Floats
    #: The starts that verification added, which have the limits but no cost, and in how many rounds.
    counterexamples: Floats
    rounds: int
    graph: ModelGraph
    #: The solver's last iterate. It may be None after Ctrl-C, or if the time ran out before any solve.
    solution: Solution | None
    #: Those before a checkpoint included.
    iterations: int
    seconds: float
    #: Whether it went on from a checkpoint.
    resumed: bool = False
    #: What was paid in cost to make a proof possible, and what it would take if that was not enough.
    smoothing: Smoothing = field(default_factory=Smoothing)

    @property
    def hidden(self) -> tuple[int, ...]:
        """The width of each hidden layer."""
        return tuple(len(layer.biases) for layer in self.controller.layers[:-1])

    @cached_property
    def flags(self) -> list[str]:
        """A sentence for each of instability, drift and late violations in the long run."""
        return long_run(self.problem, self.controller).flags
