"""The pictures of a report, as PNG files' bytes."""

import io
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ...solvers.arrays import Floats
from ..model.feedback import SensedLaw
from ..model.finite_differences import jacobians
from ..model.plant import Trajectories
from ..model.problem import ControlProblem
from ..policy.controller import Controller
from ..verification.long_run import LongRun

#: Users' names are text, never formulas.
STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.titlesize": 10, "axes.titley": 1.0}
_HEIGHT, _WIDTH, _COLUMNS, _MOST_STATES, _MOST_LINES = 2.6, 3.9, 3, 8, 6
# The range of the measurements is found from so many starts.
_SAMPLED_READINGS = 64
_COLOURS = "tab:blue", "tab:orange", "tab:green"


def _panels(count: int) -> tuple[Figure, list[Any]]:
    columns = 2 if count == 4 else min(count, _COLUMNS)
    rows = math.ceil(count / columns)
    figure = Figure((_WIDTH * columns, _HEIGHT * rows))
    figure.subplots_adjust(0.16 / columns, 0.18 / rows, 1 - 0.06 / columns, 1 - 0.11 / rows, 0.28, 0.45)
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axis in itertools.chain.from_iterable((panel.xaxis, panel.yaxis) for panel in panels):
        axis.set_major_locator(MaxNLocator(4))
    return figure, panels


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()


def _times(problem: ControlProblem, count: int) -> Floats:
    return np.arange(count) * float(problem.dt or 1)


def _drawable(values: Floats) -> Floats:
    return np.where(np.abs(values) < 1e30, values, np.nan)


def _lines(problem: ControlProblem, run: Trajectories, states: list[int]) -> Iterator[Floats]:
    """For each panel, (starts, points, 2). An input is held over its step."""
    times = _times(problem, len(run.states))
    series = [(times, run.states[:, :, index]) for index in states]
    series += [
        (np.repeat(times, 2)[1:-1], held) for held in np.repeat(run.inputs, 2, axis=0).transpose(2, 0, 1)
    ]
    for t, values in series:
        yield np.stack(np.broadcast_arrays(t, _drawable(values.T)), axis=-1)


def trajectories(
    problem: ControlProblem, many: Trajectories | None, few: Trajectories, nmpc: Trajectories | None
) -> bytes:
    """`many` are faint, and red where they break a limit. The NMPC's are dashed, beside the `few`."""
    ports, limits = problem.ports, problem.limits
    room = np.minimum(few.states[1:] - limits.lower, limits.upper - few.states[1:]) / ports.states.scale
    nearest = np.argsort(np.nan_to_num(room, nan=np.inf).min(axis=(0, 1)), kind="stable")[:2]
    spaced = np.linspace(0, len(ports.states) - 1, _MOST_STATES - 2).astype(int)
    states = (
        list(range(len(room[0, 0]))) if len(ports.states) <= _MOST_STATES else sorted({*nearest, *spaced})
    )
    signals = [(ports.states, index) for index in states] + [
        (ports.inputs, i) for i in range(len(ports.inputs))
    ]
    figure, panels = _panels(len(signals))
    layers: list[tuple[Trajectories, dict[str, Any]]] = [(few, {"colors": _COLOURS, "linewidths": 1.6})]
    if many is not None:
        colours = np.where(many.violations() > 0, "#d6272899", "#80808030")
        layers.insert(0, (many, {"colors": colours.tolist(), "linewidths": 0.6}))
    if nmpc is not None:
        layers.append((nmpc, {"colors": _COLOURS, "linewidths": 1.6, "linestyles": "dashed"}))
    for run, style in layers:
        for panel, lines in zip(panels, _lines(problem, run, states), strict=True):
            panel.add_collection(LineCollection(list(lines), **style))
    for panel, (group, index) in zip(panels, signals, strict=True):
        panel.autoscale_view()
        low, high = panel.get_ylim()
        # A distant bound would flatten the picture.
        for bound in group.lower[index], group.upper[index]:
            if 2 * low - high <= bound <= 2 * high - low:
                panel.axhline(bound, color="black", linestyle=":", linewidth=1)
        panel.set_title(f"{'state' if group is ports.states else 'input'} {group.names[index]}")
        panel.set_xlabel("time" if problem.dt else "step")
    return _png(figure)


def margins(problem: ControlProblem, runs: list[Trajectories]) -> bytes:
    """The room left at each step, for the limits that come nearest."""
    limits = problem.limits
    room = (
        -100 * np.fmax.reduce(np.concatenate([run.excesses for run in runs], axis=1), axis=1) / limits.scales
    )
    figure, (panel, legend) = _panels(2)
    for index in np.argsort(np.fmin.reduce(room, axis=0))[:_MOST_LINES]:
        panel.plot(np.arange(len(room)) + 1, _drawable(room[:, index]), ".-", label=limits.names[index])
    panel.axhline(0, color="black", linestyle=":", linewidth=1)
    panel.set(title="least room, % of the limit's scale", xlabel="step")
    panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    legend.axis("off")
    legend.legend(*panel.get_legend_handles_labels(), loc="center left", frameon=False)
    return _png(figure)


def policy(problem: ControlProblem, controller: Controller) -> bytes:
    """Each input over the two observed signals that move it most, with the others at their nominal values.

    For a controller with memory, it is the first input of a run.
    """
    observed, inputs, box = controller.ports.observed, controller.inputs, problem.start_box
    points = np.vstack([box.nominal, box.lower, box.upper, problem.sample(_SAMPLED_READINGS)])
    readings = problem.sensors(points[:, : box.n_states], points[:, box.signals])
    seen = np.hstack([readings, points[:, box.n_states : box.signals.start + problem.n_seen_signals]])
    middle, lower, upper = seen[0], np.nanmin(seen, axis=0), np.nanmax(seen, axis=0)
    law = SensedLaw(controller.packed_policy.step)
    half = np.where(upper > lower, (upper - lower) / 2, observed.scale)
    sample = np.random.default_rng(0).uniform(-1, 1, (32, len(observed)))
    effects = np.abs(jacobians(lambda z: law(middle + half * z), sample)).mean(axis=0)
    figure, panels = _panels(min(len(inputs), _MOST_LINES))
    for index, panel in enumerate(panels):
        columns = np.sort(np.argsort(-effects[index], kind="stable")[:2])
        axes = [(lower + upper)[i] / 2 + half[i] * np.linspace(-1, 1, 61) for i in columns]
        points = np.tile(middle, (61,) * len(columns) + (1,))
        points[..., columns] = np.stack(np.meshgrid(*axes), axis=-1)
        values = law(points)[..., index]
        if len(columns) == 1:
            panel.plot(axes[0], values)
        else:
            figure.colorbar(panel.pcolormesh(*axes, values), ticks=MaxNLocator(4))
            panel.set_ylabel(observed.names[columns[1]])
        panel.set(title=f"input {inputs.names[index]}", xlabel=observed.names[columns[0]])
    return _png(figure)


def settling(problem: ControlProblem, late: LongRun) -> bytes:
    figure, (panel, plane) = _panels(2)
    times, states = _times(problem, len(late.distances)), problem.ports.states
    for index in np.sort(np.argsort(-np.nan_to_num(late.model.offsets / states.scale))[:_MOST_LINES]):
        panel.plot(
            times, _drawable(late.distances[:, index] / states.scale[index] * 100), label=states.names[index]
        )
    panel.axvline(times[problem.horizon], color="black", linestyle=":", linewidth=1)
    panel.set(title="distance from the set point, % of scale", xlabel="time" if problem.dt else "step")
    lines = panel.lines[:-1]
    panel.legend(lines, [line.get_label() for line in lines], loc="upper left", bbox_to_anchor=(1, 1))
    circle = np.exp(1j * np.linspace(0, 2 * np.pi, 100))
    plane.plot(circle.real, circle.imag, color="black", linestyle=":", linewidth=1)
    plane.plot(late.eigenvalues.real, late.eigenvalues.imag, "x")
    plane.set(title="closed-loop eigenvalues", aspect="equal")
    return _png(figure)
