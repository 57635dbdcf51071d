"""Optimize and train: a neural controller from a control problem, by one large NLP."""

from .attempts import TrainingProgress
from .controller import Controller
from .network import Network
from .problem import ControlProblem, Published
from .simulation import Trajectories, simulate
from .training import TrainingResult, Verdict, train

__all__ = [
    "ControlProblem",
    "Controller",
    "Network",
    "Published",
    "TrainingProgress",
    "TrainingResult",
    "Trajectories",
    "Verdict",
    "simulate",
    "train",
]
