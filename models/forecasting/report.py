"""A comparison as a table and as a plot."""

import io

import numpy as np
from matplotlib.figure import Figure
from rich.table import Table

from .days import HOURS
from .study import Comparison

COLOURS = ("#D55E00", "#E69F00", "#56B4E9", "#0072B2")


def table(comparison: Comparison) -> Table:
    result = Table("Trained for", "Cost a day", "Saving", "RMS error", "Hours short")
    for column in result.columns[1:]:
        column.justify = "right"
    for method, scores in comparison.scores().groupby("method", sort=False):
        spread = f" ± {scores['cost'].std():.2f}" if len(scores) > 1 else ""
        result.add_row(
            str(method),
            f"{scores['cost'].mean():.2f}{spread}",
            f"{comparison.saving(str(method)):.1%}",
            f"{scores['rmse'].mean():.3g}",
            f"{scores['short'].mean():.1%}",
        )
    return result


def plot(comparison: Comparison) -> bytes:
    """A PNG of the cost by hour, and of the first seed's schedules on the test day of highest load."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    costs, schedules = figure.subplots(1, 2, sharex=True)
    hours = np.arange(HOURS)
    peak = int(np.nanargmax(comparison.load.max(axis=1)))
    for (method, plans), colour in zip(comparison.plans.items(), COLOURS, strict=True):
        cost = comparison.hourly_cost(method)
        costs.plot(hours, cost.mean(axis=0), color=colour)
        costs.fill_between(hours, cost.min(axis=0), cost.max(axis=0), color=colour, alpha=0.2, linewidth=0)
        schedules.plot(hours, plans.schedule[0, peak], color=colour, label=method)
    schedules.plot(hours, comparison.load[peak], "k.", label="Load")
    band = ", with the seeds' range" if len(comparison.seeds) > 1 else ""
    costs.set(
        title=f"Mean cost on the test days{band}",
        xlabel="Hour of the day",
        ylabel="Cost an hour",
        xticks=hours[::3],
    )
    costs.set_ylim(bottom=0)
    schedules.set(
        title=f"Schedules on the peak day, {comparison.dates[peak]:%Y-%m-%d}", xlabel="Hour of the day"
    )
    schedules.set_ylabel("Load, in the data's unit")
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(f"Load forecasting on {comparison.source}", parse_math=False, wrap=True)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=100)
    return content.getvalue()
