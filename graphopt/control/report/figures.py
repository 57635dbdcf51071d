"""The pictures of a report. Each function returns a figure, which `png` encodes."""

import io
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ...graph.drawing.canvas import shortened
from ...solvers.arrays import Floats
from ..model.feedback import SensedLaw
from ..model.finite_differences import jacobians
from ..model.plant import Trajectories
from ..model.problem import ControlProblem
from ..policy.controller import Controller
from ..verification.long_run import LongRun

#: Users' names and units are text, never formulas.
STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titley": 1.0,
}

# The layout is fixed, in inches, since Matplotlib's automatic ones must first draw each figure to measure it.
_PANEL_WIDTH = 3.9
_PANEL_HEIGHT = 2.6
# Within those, the room about the axes for ticks, labels and titles.
_LEFT = 0.9
_RIGHT = 0.15
_BELOW = 0.5
_ABOVE = 0.3
_COLOUR_BAR = 0.6  # further room on the right, for the ticks and the label of a colour bar
_LEGEND_ROW = 0.22
_LEGEND_CHARACTER = 0.065  # the width of one
_LEGEND_HANDLE = 0.6  # the width of the line before an entry, and of the gap after it
_MOST_COLUMNS = 3  # fill the width of the page
_LONGEST_LABEL = 34  # characters fit beside a panel
# More panels of states, or more lines in one panel, would be hard to read.
_MOST_STATES = 8
_MOST_LINES = 6
# Of a larger plant's panels, so many go to the states that come nearest their bounds.
_NEAREST_STATES = 2
# A run that has diverged is cut off at this size, since larger numbers can overflow an axis's transform.
_LARGEST_DRAWN = 1e30

# The range of the measurements is found from so many starts.
_SAMPLED_READINGS = 64
# The signals that move an input most are found from its slopes at so many points.
_SAMPLED_SLOPES = 32
_SLICE_POINTS = 61  # along each axis; odd, so that the middle is among them

_COLOURS = "tab:blue", "tab:orange", "tab:green"
_SAFE_COLOUR, _UNSAFE_COLOUR = "#808080", "#d62728"
_GUIDE: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1}


def png(figure: Figure) -> bytes:
    """Return the content of a PNG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()


def trajectories(
    problem: ControlProblem, many: Trajectories | None, few: Trajectories, nmpc: Trajectories | None
) -> Figure:
    """Draw a panel for each input, and for each state or a choice of them.

    Args:
        many: Runs for the background, which are faint, and red where they break a limit.
        few: Up to three runs, each in its own colour.
        nmpc: The NMPC's runs from the same starts as `few`, which are dashed.
    """
    ports, states = problem.ports, _states_to_draw(problem, few)
    layers: list[tuple[Trajectories, dict[str, Any]]] = [(few, {"colors": _COLOURS, "linewidths": 1.6})]
    legend = {
        f"controller, start {number}" if len(few.costs) > 1 else "controller": _sample(color=colour)
        for number, colour in enumerate(_COLOURS[: len(few.costs)], 1)
    }
    if nmpc is not None:
        layers.append((nmpc, {"colors": _COLOURS, "linewidths": 1.6, "linestyles": "dashed"}))
        legend["NMPC, same start"] = _sample(color="black", linestyle="dashed")
    if many is not None:
        is_unsafe = many.violations() > 0
        colours = [(_UNSAFE_COLOUR, 0.6) if unsafe else (_SAFE_COLOUR, 0.19) for unsafe in is_unsafe]
        layers.insert(0, (many, {"colors": colours, "linewidths": 0.6}))
        if not is_unsafe.all():
            legend["test starts"] = _sample(color=_SAFE_COLOUR, linewidth=0.6)
        if is_unsafe.any():
            legend["breaks a limit"] = _sample(color=_UNSAFE_COLOUR, linewidth=0.6)
    legend["bound"] = _sample(**_GUIDE)

    shown = [("state", ports.states, index) for index in states]
    shown += [("input", ports.inputs, index) for index in range(len(ports.inputs))]
    figure, panels = _panels(len(shown), legend)
    for run, style in layers:
        for panel, lines in zip(panels, _lines(problem, run, states), strict=True):
            panel.add_collection(LineCollection(list(lines), **style))
    for panel, (kind, signals, index) in zip(panels, shown, strict=True):
        panel.autoscale_view()
        low, high = panel.get_ylim()
        # A distant bound would flatten the picture.
        for bound in signals.lower[index], signals.upper[index]:
            if 2 * low - high <= bound <= 2 * high - low:
                panel.axhline(bound, **_GUIDE)
        name = signals.names[index]
        panel.set(title=f"{kind} {name}", xlabel=_time_label(problem), ylabel=_label(problem, name))
    return figure


def margins(problem: ControlProblem, runs: list[Trajectories]) -> Figure:
    """Draw the least room that any of the runs leaves at each step, for the limits that come nearest."""
    limits = problem.limits
    excesses = np.full((max(len(run.excesses) for run in runs), len(limits.names)), np.nan)
    for run in runs:
        steps = len(run.excesses)
        excesses[:steps] = np.fmax(excesses[:steps], np.fmax.reduce(run.excesses, axis=1))
    room = -100 * excesses / limits.scales
    nearest = np.argsort(np.fmin.reduce(room, axis=0))[:_MOST_LINES]
    legend = {limits.names[index]: _sample(color=f"C{place}") for place, index in enumerate(nearest)}
    figure, (panel,) = _panels(1, legend | {"no room": _sample(**_GUIDE)}, width=2 * _PANEL_WIDTH)
    for place, index in enumerate(nearest):
        panel.plot(_times(problem, len(room) + 1)[1:], _drawable(room[:, index]), ".-", color=f"C{place}")
    panel.axhline(0, **_GUIDE)
    panel.set(title="least room", xlabel=_time_label(problem), ylabel="% of the limit's scale")
    return figure


def policy(problem: ControlProblem, controller: Controller) -> Figure:
    """Draw each input over the two observed signals that move it most, with the others at nominal values.

    For a controller with memory, it is the first input of a run.
    """
    observed, inputs, box = controller.ports.observed, controller.inputs, problem.start_box
    starts = np.vstack([box.nominal, box.lower, box.upper, problem.sample(_SAMPLED_READINGS)])
    readings = problem.sensors(starts[:, : box.n_states], starts[:, box.signals])
    seen = np.hstack([readings, starts[:, box.n_states : box.signals.start + problem.n_seen_signals]])
    nominal, lower, upper = seen[0], np.nanmin(seen, axis=0), np.nanmax(seen, axis=0)
    radius = np.where(upper > lower, (upper - lower) / 2, observed.scale)
    law = SensedLaw(controller.packed_policy.step)
    sample = np.random.default_rng(0).uniform(-1, 1, (_SAMPLED_SLOPES, len(observed)))
    effects = np.abs(jacobians(lambda z: law(nominal + radius * z), sample)).mean(axis=0)

    count = min(len(inputs), _MOST_LINES)
    figure, panels = _panels(count, {}, width=_PANEL_WIDTH + _COLOUR_BAR, right=_RIGHT + _COLOUR_BAR)
    for index, panel in enumerate(panels):
        columns = np.sort(np.argsort(-effects[index], kind="stable")[:2])
        axes = [(lower + upper)[i] / 2 + radius[i] * np.linspace(-1, 1, _SLICE_POINTS) for i in columns]
        points = np.tile(nominal, (_SLICE_POINTS,) * len(columns) + (1,))
        points[..., columns] = np.stack(np.meshgrid(*axes), axis=-1)
        values, name = law(points)[..., index], inputs.names[index]
        if len(columns) == 1:
            panel.plot(axes[0], values)
            panel.set_ylabel(_label(problem, name))
        else:
            mesh = panel.pcolormesh(axes[0], axes[1], values)
            figure.colorbar(mesh, ticks=MaxNLocator(4), label=_label(problem, name))
            panel.set_ylabel(_label(problem, observed.names[columns[1]]))
        panel.set(title=f"input {name}", xlabel=_label(problem, observed.names[columns[0]]))
    return figure


def settling(problem: ControlProblem, late: LongRun) -> Figure:
    """Draw the distances of the states that end farthest from their set points, and the eigenvalues."""
    times, states = _times(problem, len(late.distances)), problem.ports.states
    farthest = np.sort(np.argsort(-np.nan_to_num(late.model.offsets / states.scale))[:_MOST_LINES])
    legend = {f"state {states.names[i]}": _sample(color=f"C{place}") for place, i in enumerate(farthest)}
    legend["end of the horizon"] = _sample(**_GUIDE)
    legend["eigenvalue"] = _sample(color="black", marker="x", linestyle="")
    legend["unit circle"] = _sample(color=_SAFE_COLOUR, linewidth=1)
    figure, (panel, plane) = _panels(2, legend)
    for place, index in enumerate(farthest):
        panel.plot(times, _drawable(100 * late.distances[:, index] / states.scale[index]), color=f"C{place}")
    panel.axvline(times[problem.horizon], **_GUIDE)
    panel.set(
        title="largest distance from the set point",
        xlabel=_time_label(problem),
        ylabel="% of the state's scale",
    )
    circle = np.exp(1j * np.linspace(0, 2 * np.pi, 100))
    plane.plot(circle.real, circle.imag, color=_SAFE_COLOUR, linewidth=1)
    plane.plot(late.eigenvalues.real, late.eigenvalues.imag, "x", color="black")
    plane.set(title="closed-loop eigenvalues", xlabel="real part", ylabel="imaginary part", aspect="equal")
    return figure


def _panels(
    count: int, legend: Mapping[str, Line2D], width: float = _PANEL_WIDTH, right: float = _RIGHT
) -> tuple[Figure, list[Axes]]:
    """Return a figure with a grid of so many panels, and with the legend below them."""
    columns = 2 if count == 4 else min(count, _MOST_COLUMNS)
    rows = math.ceil(count / columns)
    texts = [shortened(text, _LONGEST_LABEL) for text in legend]
    entry_width = _LEGEND_HANDLE + _LEGEND_CHARACTER * max(map(len, texts), default=0)
    legend_rows = math.ceil(len(legend) / (width * columns // entry_width))
    legend_height = _LEGEND_ROW * legend_rows
    total_width, total_height = width * columns, _PANEL_HEIGHT * rows + legend_height
    figure = Figure((total_width, total_height))
    figure.subplots_adjust(
        left=_LEFT / total_width,
        right=1 - right / total_width,
        bottom=(_BELOW + legend_height) / total_height,
        top=1 - _ABOVE / total_height,
        wspace=(_LEFT + right) / (width - _LEFT - right),
        hspace=(_BELOW + _ABOVE) / (_PANEL_HEIGHT - _BELOW - _ABOVE),
    )
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in panels:
        panel.xaxis.set_major_locator(MaxNLocator(4))
        panel.yaxis.set_major_locator(MaxNLocator(4))
    if legend:
        style: dict[str, Any] = {"loc": "lower center", "frameon": False, "borderaxespad": 0}
        figure.legend(list(legend.values()), texts, ncols=math.ceil(len(legend) / legend_rows), **style)
    return figure, panels


def _sample(**style: Any) -> Line2D:
    """Return a line for a legend."""
    return Line2D([], [], **style)


def _label(problem: ControlProblem, name: str) -> str:
    return shortened(problem.labels.axis(name), _LONGEST_LABEL)


def _time_label(problem: ControlProblem) -> str:
    return problem.labels.time_axis() if problem.dt else "step"


def _times(problem: ControlProblem, count: int) -> Floats:
    return np.arange(count) * float(problem.dt or 1)


def _drawable(values: Floats) -> Floats:
    return np.where(np.abs(values) < _LARGEST_DRAWN, values, np.nan)


def _states_to_draw(problem: ControlProblem, runs: Trajectories) -> list[int]:
    """Return all the states, or else those that come nearest their bounds and others evenly spaced."""
    states, limits = problem.ports.states, problem.limits
    if len(states) <= _MOST_STATES:
        return list(range(len(states)))
    room = np.minimum(runs.states[1:] - limits.lower, limits.upper - runs.states[1:]) / states.scale
    nearest = np.argsort(np.nan_to_num(room, nan=np.inf).min(axis=(0, 1)), kind="stable")[:_NEAREST_STATES]
    spaced = np.linspace(0, len(states) - 1, _MOST_STATES - _NEAREST_STATES).astype(int)
    return sorted({*nearest.tolist(), *spaced.tolist()})


def _lines(problem: ControlProblem, run: Trajectories, states: list[int]) -> Iterator[Floats]:
    """Yield the lines of each panel, as (starts, points, 2). An input is held over its step."""
    times = _times(problem, len(run.states))
    series = [(times, run.states[:, :, index]) for index in states]
    step_ends, held_inputs = np.repeat(times, 2)[1:-1], np.repeat(run.inputs, 2, axis=0)
    series += [(step_ends, held_inputs[:, :, index]) for index in range(len(problem.inputs))]
    for t, values in series:
        yield np.stack(np.broadcast_arrays(t, _drawable(values.T)), axis=-1)
