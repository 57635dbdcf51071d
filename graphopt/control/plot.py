"""A picture of closed-loop trajectories."""

import io
import math
from pathlib import Path

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from ..files import write_atomically
from .problem import ControlProblem
from .simulation import Trajectories

_HEIGHT, _WIDTH, _TITLE_HEIGHT = 2.6, 4.0, 0.7


def plot_trajectories(problem: ControlProblem, run: Trajectories, path: Path, title: str) -> None:
    """Save a PNG with a panel for each state and input. Trajectories that break a bound are red."""
    times = np.arange(len(run.states)) * (problem.dt or 1)
    # An input is held over its step.
    series = [
        ("state", problem.scales.states, times, run.states),
        ("input", problem.scales.inputs, np.repeat(times, 2)[1:-1], np.repeat(run.inputs, 2, axis=0)),
    ]
    panels = [
        (kind, signals, t, values[:, :, i].T, i)
        for kind, signals, t, values in series
        for i in range(len(signals))
    ]
    columns = math.ceil(math.sqrt(len(panels)))
    rows = math.ceil(len(panels) / columns)
    height = _HEIGHT * rows + _TITLE_HEIGHT
    figure = Figure((_WIDTH * columns, height))
    figure.subplots_adjust(0.6 / _WIDTH / columns, 0.5 / height, 0.98, 1 - _TITLE_HEIGHT / height, 0.22, 0.42)
    figure.suptitle(f"{title} (dashed: bounds; red: a bound is broken)", y=1 - 0.1 / height, parse_math=False)
    for index, (kind, signals, t, values, i) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        broken = ((values < signals.lower[i]) | (values > signals.upper[i]))[:, 1:].any(axis=1)
        lines = np.stack(np.broadcast_arrays(t, values), axis=-1)
        for chosen, colour, opacity in (~broken, "tab:blue", 0.25), (broken, "tab:red", 0.7):
            axes.add_collection(
                LineCollection(list(lines[chosen]), colors=colour, alpha=opacity, linewidths=0.7)
            )
        for bound in filter(math.isfinite, (signals.lower[i], signals.upper[i])):
            axes.axhline(bound, color="black", linestyle="--", linewidth=0.8)
        axes.autoscale_view()
        axes.set_title(f"{kind} {signals.names[i]}", fontsize=10, parse_math=False)
        axes.set_xlabel("time" if problem.dt else "step")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    write_atomically(path, buffer.getvalue())
