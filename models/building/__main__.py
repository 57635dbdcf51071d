"""python -m graphopt.models.building [LOGS [WEATHER]]"""

from pathlib import Path
from typing import Annotated

import typer

from graphopt import ModelError
from graphopt.io import check_writable, csv_bytes, save
from graphopt.models.command import console, progress_bars, reported
from graphopt.solvers import rank

from .first_order import published_first_order
from .limits import Limits
from .records import Record, read_logs, read_weather
from .synthetic import synthetic_logs

Range = tuple[float, float]
app = typer.Typer(add_completion=False)


def _periods(logs: Path | None, weather: Path | None, zone: str | None) -> tuple[Record, Record]:
    if logs is None:
        return synthetic_logs(seed=0), synthetic_logs(seed=1)
    training = read_logs(logs, zone=zone)
    return training.split() if weather is None else (training, read_weather(weather, training, zone=zone))


@app.command()
def main(
    logs: Annotated[
        Path | None, typer.Argument(help="A CSV file of logs to fit and train on. With none, synthetic data.")
    ] = None,
    weather: Annotated[
        Path | None, typer.Argument(help="Weather or logs to test on. With none, the last third of the logs.")
    ] = None,
    occupied: Annotated[
        Range, typer.Option(help="The comfort band while occupied, in °C.")
    ] = Limits.occupied,
    vacant: Annotated[Range, typer.Option(help="The band at other times.")] = Limits.vacant,
    supply: Annotated[
        Range, typer.Option(help="The supply water's range. Its lower end is off.")
    ] = Limits.supply,
    comfort_price: Annotated[
        float, typer.Option(help="The hours at full power that one K·h outside the band is worth.")
    ] = 1.0,
    published_model: Annotated[
        bool, typer.Option(help="Use the Intelligent Workplace's published first-order model, and fit none.")
    ] = False,
    zone: Annotated[str | None, typer.Option(help="The time zone of the files' clock.")] = None,
    updates: Annotated[int, typer.Option(help="The policy's gradient steps.")] = 400,
    seed: Annotated[int, typer.Option(help="Seeds the training and the thermostat's search.")] = 0,
    out: Annotated[Path, typer.Option(help="The folder for the plot and the scores.")] = Path("building"),
) -> None:
    """Fit a building to its logs, and compare a thermostat, MPC and a projected policy on it."""
    with reported():
        limits = Limits(occupied, vacant, supply)
        if published_model and supply != Limits.supply:
            raise ModelError("The published model holds only for supply water from 20 to 65 °C")
        training, test = _periods(logs, weather, zone)
        check_writable(out)

        from . import report, study

        with progress_bars() as progress:
            bar = progress.add_task("", total=updates + study.OTHER_STAGES)
            comparison = study.compare(
                training,
                test,
                limits=limits,
                model=published_first_order() if published_model else None,
                comfort_price=comfort_price,
                updates=updates,
                seed=seed,
                on_progress=lambda stage: progress.update(bar, description=stage, advance=1),
            )
        for part in report.summary(comparison):
            console().print(part)
        scores = csv_bytes(comparison.scores().assign(data=test.name), "%.7g")
        if rank() == 0:
            save({out / "heating.png": report.plot(comparison), out / "scores.csv": scores})
        console().print(f"Saved heating.png and scores.csv in {out}")


if __name__ == "__main__":
    app()
