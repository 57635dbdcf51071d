"""Optimize and train: from a control problem to a proved neural controller, by one large NLP."""

from .comparison import Comparison, compare
from .controller import Controller
from .export import export_c, export_onnx
from .imitation import imitate
from .long_run import LongRun, long_run
from .lqr import local_law
from .network import Network
from .nmpc import NMPC
from .plant import Trajectories
from .problem import ControlProblem, Published
from .report import write_report
from .simulation import simulate
from .solves import TrainingProgress
from .training import TrainingResult, train
from .verification import Verdict, verify

__all__ = [
    "NMPC",
    "Comparison",
    "ControlProblem",
    "Controller",
    "LongRun",
    "Network",
    "Published",
    "TrainingProgress",
    "TrainingResult",
    "Trajectories",
    "Verdict",
    "compare",
    "export_c",
    "export_onnx",
    "imitate",
    "local_law",
    "long_run",
    "simulate",
    "train",
    "verify",
    "write_report",
]
