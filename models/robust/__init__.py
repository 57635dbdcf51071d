"""Provably robust control: a network whose actions are projected onto those that keep a plant stable.

python -m graphopt.models.robust [synthetic | feedthrough | microgrid | FILE]
"""

import sys
from importlib.util import find_spec

if _missing := [name for name in ("torch", "cvxpy", "stable_baselines3") if find_spec(name) is None]:
    _names = " and ".join(_missing)
    _message = f'This study needs {_names}. In the graphopt folder, run: pip install ".[studies]"'
    if "cvxpy" in _missing and sys.version_info >= (3, 15):
        _message += ". Use Python 3.14 for it, since the solvers that cvxpy needs have no build for 3.15."
    # Python imports the package, with this as the program's name, before it runs __main__.
    if sys.argv[:1] == ["-m"]:
        print(_message, file=sys.stderr)
        sys.exit(2)
    raise ModuleNotFoundError(_message, name=_missing[0])

from .certificate import Certificate
from .disturbances import Adversary, Disturbance, Ordinary
from .examples import microgrid, synthetic
from .policy import Policy
from .ppo import SafeEnvironment, train_ppo
from .reading import read_system
from .safety import SafeActions, decay_rates, sample_states
from .simulation import Simulator
from .study import Score, compare, linear, score
from .synthesis import lqr_gain, synthesize
from .system import System
from .training import train

__all__ = [
    "Adversary",
    "Certificate",
    "Disturbance",
    "Ordinary",
    "Policy",
    "SafeActions",
    "SafeEnvironment",
    "Score",
    "Simulator",
    "System",
    "compare",
    "decay_rates",
    "linear",
    "lqr_gain",
    "microgrid",
    "read_system",
    "sample_states",
    "score",
    "synthesize",
    "synthetic",
    "train",
    "train_ppo",
]
