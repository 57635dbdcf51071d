"""A comparison as text, tables and a plot."""

import io
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from rich import box
from rich.table import Column, Table

from .records import DAY, STEP, STEP_HOURS
from .study import LEADS, PREDICTIVE, PROJECTED, THERMOSTAT, Comparison

#: Over a longer time the curves could not be told apart.
PLOTTED_STEPS = 3 * DAY


def summary(comparison: Comparison) -> Iterator[str | Table]:
    for role, record in ("Trained on", comparison.logs), ("Tested on", comparison.test.record):
        gaps = f", without {record.steps_left_out} steps in long gaps" if record.steps_left_out else ""
        yield f"{role} {record.name}: {len(record) / DAY:.0f} days{gaps}"
    if "heat" not in comparison.logs:
        yield "The logs have no heat column, so the energy's scale is arbitrary: read only the savings."
    constants = ", ".join(f"{hours:.3g}" for hours in comparison.plant.time_constants)
    yield f"The plant's time constants: {constants} h"
    if (errors := comparison.model_errors()).empty:
        yield "The test period has too few logs to check the models against."
    else:
        formats = dict.fromkeys([*LEADS, "free run"], "{:.2f} K") | {"heat error": "{:+.1%}"}
        yield _table("Errors on the test period", errors, formats)
    thermostat, mpc = comparison.thermostat, comparison.mpc
    yield (
        f"Thermostat: set point {thermostat.set_point:.2f} °C, setback {thermostat.setback:.2f} °C, "
        f"lead {thermostat.lead * STEP_HOURS:g} h, gain {thermostat.gain:.2f}/K"
    )
    yield f"MPC: margin {mpc.margin:.2f} K, floor {mpc.floor:.2f} °C"
    formats = {"energy": "{:,.0f}", "saving": "{:.1f}%"}
    formats |= dict.fromkeys(["too cold", "too warm", "discomfort"], "{:.1f}")
    yield _table("Energy in kWh, and K·h outside the band", comparison.scores(), formats)


def _table(title: str, frame: pd.DataFrame, formats: dict[str, str]) -> Table:
    columns = (Column(name, justify="right") for name in formats)
    table = Table("", *columns, title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name, row in frame.iterrows():
        table.add_row(
            str(name), *("" if np.isnan(row[c]) else form.format(row[c]) for c, form in formats.items())
        )
    return table


def plot(comparison: Comparison) -> bytes:
    """A PNG of three days of median demand, and of the savings over the whole period."""
    season, baseline = comparison.test, comparison.runs[THERMOSTAT]
    times = (season.record.times + STEP).tz_localize(None).to_numpy()
    demand = np.convolve(baseline.heat, np.ones(min(PLOTTED_STEPS, len(season))), "valid")
    first = int(np.argsort(demand)[len(demand) // 2])
    shown = slice(first, first + PLOTTED_STEPS)

    figure = Figure(figsize=(9, 7), layout="constrained")
    indoor, heat, saved = figure.subplots(3)
    indoor.fill_between(
        times[shown], season.lower[shown], season.upper[shown], color="0.92", step="mid", label="comfort band"
    )
    for name in THERMOSTAT, PREDICTIVE, PROJECTED:
        run = comparison.runs[name]
        indoor.plot(times[shown], run.indoor[shown], label=name, linewidth=1.2)
        heat.plot(times[shown], run.heat[shown], linewidth=1.2)
        saved.plot(times, STEP_HOURS * np.cumsum(baseline.heat - run.heat), linewidth=1.2)
    indoor.set_ylim(top=max(run.indoor[shown].max() for run in comparison.runs.values()) + 0.5)
    indoor.set_ylabel("Indoor (°C)")
    heat.set_ylabel("Heat (kW)")
    saved.set_ylabel("Energy saved (kWh)")
    for axes in indoor, heat, saved:
        axes.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))  # type: ignore[no-untyped-call]
    figure.suptitle(f"Heating on {season.record.name}", parse_math=False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90)
    return png.getvalue()
