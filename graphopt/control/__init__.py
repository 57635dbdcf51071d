"""Optimize and train: from a control problem to a proved neural controller, by one large NLP."""

from .baselines.comparison import Comparison, compare
from .baselines.imitation import imitate
from .baselines.nmpc import NMPC
from .model.lqr import local_law
from .model.plant import Trajectories
from .model.problem import ControlProblem, Published
from .model.simulation import simulate
from .policy.controller import Controller
from .policy.export import export_c, export_onnx
from .report import write_report
from .training.network import Network
from .training.progress import TrainingProgress
from .training.result import TrainingResult
from .training.smoothing import Smoothing
from .training.train import train
from .verification import Verdict, changes_since, verify
from .verification.long_run import LongRun, long_run

__all__ = [
    "NMPC",
    "Comparison",
    "ControlProblem",
    "Controller",
    "LongRun",
    "Network",
    "Published",
    "Smoothing",
    "TrainingProgress",
    "TrainingResult",
    "Trajectories",
    "Verdict",
    "changes_since",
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
