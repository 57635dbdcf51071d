"""python -m graphopt.models.forecasting [FILES]"""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from graphopt.io import check_writable, csv_bytes, save
from graphopt.models.command import console, progress_bars, reported
from graphopt.solvers import rank

from .days import DEFAULT_ZONE, read_days, read_holidays
from .synthetic import synthetic_days

app = typer.Typer(add_completion=False)


@app.command()
def main(
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="Tables of time, load and temperature. With none, synthetic data."),
    ] = None,
    zone: Annotated[str, typer.Option(help="The time zone whose clock defines a day.")] = DEFAULT_ZONE,
    holidays: Annotated[
        Path | None, typer.Option(help="A date on each line, in place of the US federal holidays.")
    ] = None,
    test_from: Annotated[
        datetime | None,
        typer.Option(formats=["%Y-%m-%d"], help="The first test day, in place of the last 20%."),
    ] = None,
    unit: Annotated[
        float | None,
        typer.Option(help="The load that prices and the ramp count as 1. By default, the mean / 1.67."),
    ] = None,
    shortfall: Annotated[float, typer.Option(help="The price of a unit scheduled too little.")] = 50.0,
    surplus: Annotated[float, typer.Option(help="The price of a unit scheduled too much.")] = 0.5,
    ramp: Annotated[
        float, typer.Option(help="The most units by which an hour may differ from the last.")
    ] = 0.4,
    steps: Annotated[int, typer.Option(help="The steps of each fit.")] = 300,
    seed: Annotated[int, typer.Option(help="The first seed.")] = 0,
    seeds: Annotated[int, typer.Option(help="How many seeds to run.")] = 1,
    out: Annotated[Path, typer.Option(help="The folder for the plot and the tables.")] = Path("forecasting"),
) -> None:
    """Train load forecasters for squared error and for the cost of their schedules, and compare them."""
    with reported():
        from . import report, study
        from .scheduling import Market

        market = Market(shortfall, surplus, ramp)
        days = read_days(*files, zone=zone) if files else synthetic_days()
        days_off = read_holidays(holidays) if holidays else None
        if days.stuck:
            console(stderr=True).print(
                f"Warning: the temperature never changes on {days.stuck} of {len(days.dates)} days"
            )
        check_writable(out)
        with progress_bars() as progress:
            bar = progress.add_task("Training", total=study.FITS * steps * seeds)
            comparison = study.compare(
                days,
                seeds=range(seed, seed + seeds),
                test_from=test_from.date() if test_from else None,
                market=market,
                unit=unit,
                holidays=days_off,
                steps=steps,
                advance=lambda taken: progress.advance(bar, taken),
            )
        console().print(f"Load forecasting on {days.source}, with days in {days.zone}")
        periods = {"Training": comparison.training_dates, "Test": comparison.dates[comparison.tested]}
        for name, dates in periods.items():
            console().print(f"{name}: {len(dates)} days from {dates[0]:%Y-%m-%d} to {dates[-1]:%Y-%m-%d}")
        unused = len(days.dates) - sum(map(len, periods.values()))
        console().print(f"Days in neither, for want of readings on the day or the day before: {unused}")
        console().print(f"Costs count a load of {comparison.unit:g} as 1. Seeds: {seeds}")
        console().print(report.table(comparison))
        if len(comparison.training_dates) < 365:
            console(stderr=True).print(
                "Warning: with under a year of training days, the forecasts can be far off"
            )
        results = {out / "costs.png": report.plot(comparison)}
        for name, table in (("scores", comparison.scores()), ("schedules", comparison.schedules())):
            labelled = table.assign(data=days.source) if not files else table
            results[out / f"{name}.csv"] = csv_bytes(labelled, "%.7g")
        if rank() == 0:
            save(results)
        console().print(f"Saved costs.png, scores.csv and schedules.csv in {out}")


if __name__ == "__main__":
    app()
