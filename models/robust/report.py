"""The study's table and plot."""

import io
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from rich import box
from rich.table import Table

from .study import ROBUST_LQR, Score

COLUMNS = (
    "ordinary\ncost",
    "÷ rob.\nLQR",
    "adversary\ncost",
    "peak\nV",
    "least\nrate",
    "unsafe\nstates",
)


def table(scores: Mapping[str, Score]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    result.add_column("controller", no_wrap=True)
    for title in COLUMNS:
        result.add_column(title, justify="right", overflow="fold")
    baseline = scores[ROBUST_LQR].ordinary.cost
    for name, score in scores.items():
        result.add_row(
            name,
            _short(score.ordinary.cost),
            _short(score.ordinary.cost / baseline, 3) if baseline else "",
            _short(score.adversarial.cost),
            _short(score.adversarial.growth.max(), 3),
            f"{score.least_rate:.4g}",
            f"{score.violations:,}",
        )
    return result


def _short(value: float, digits: int = 4) -> str:
    return (
        f"{value:.{digits}g}" if value < 10**digits else f"{value:.1e}".replace("e+0", "e").replace("+", "")
    )


def plot(scores: Mapping[str, Score], step: float, title: str) -> bytes:
    """A PNG of the ordinary costs, and of the Lyapunov function under each disturbance."""
    figure = Figure((11, 3.9), layout="constrained")
    figure.suptitle(title, parse_math=False)
    costs, ordinary, adversarial = figure.subplots(1, 3)
    adversarial.sharey(ordinary)
    # One unstable rival would flatten the other bars.
    widest = min(3 * scores[ROBUST_LQR].ordinary.cost, 1e30)
    for index, (name, score) in enumerate(scores.items()):
        cost, colour = score.ordinary.cost, f"C{index}"
        costs.bar_label(costs.barh(name, min(cost, widest), color=colour), [f" {_short(cost)}"])
        for panel, outcome in (ordinary, score.ordinary), (adversarial, score.adversarial):
            times = step * np.arange(len(outcome.growth))
            style, label = ("--", f"{name} (unsafe)") if score.violations else ("-", name)
            panel.semilogy(times, outcome.growth.clip(1e-30, 1e30), style, color=colour, label=label)
    costs.set(title="Ordinary cost", xlabel="cost")
    costs.margins(x=0.35)
    costs.invert_yaxis()
    ordinary.set(title="Ordinary disturbance", xlabel="time (s)", ylabel="largest V / V(0)")
    ordinary.set_ylim(top=min(ordinary.get_ylim()[1], 1e4))
    adversarial.set(title="Adversary", xlabel="time (s)", ylabel="largest V / V(0)")
    figure.legend(*ordinary.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    return image.getvalue()
