"""The study's command."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from rich.progress import Progress, TaskID

from graphopt import ModelError
from graphopt.io import check_writable, save
from graphopt.models.command import console, progress_bars, reported
from graphopt.solvers import rank

from . import (
    Certificate,
    Policy,
    Score,
    System,
    compare,
    microgrid,
    read_system,
    report,
    synthesize,
    synthetic,
)
from .ppo import PPO_STEPS
from .training import UPDATES

EXAMPLES: dict[str, Callable[[], System]] = {
    "synthetic": synthetic,
    "feedthrough": partial(synthetic, True),
    "microgrid": microgrid,
}
app = typer.Typer(add_completion=False)


@app.command()
def main(
    system: Annotated[
        str, typer.Argument(help="synthetic (D = 0), feedthrough (D ≠ 0), microgrid, or a JSON or .npz file.")
    ] = "synthetic",
    updates: Annotated[int, typer.Option(min=0, help="Updates through the simulator; 0 for none.")] = UPDATES,
    ppo_steps: Annotated[
        int, typer.Option(min=0, help="Steps of the plant for PPO; 0 for none.")
    ] = PPO_STEPS,
    step: Annotated[float, typer.Option(help="Seconds for which an action is held.")] = 0.01,
    horizon: Annotated[float, typer.Option(help="Seconds in a run.")] = 2.0,
    starts: Annotated[int, typer.Option(min=1, help="Runs that score each controller.")] = 1000,
    states: Annotated[int, typer.Option(min=1, help="States at which the guarantee is tested.")] = 100_000,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Also draws the ordinary disturbance.")] = 0,
    out: Annotated[Path, typer.Option(help="The folder for the plot, certificate and networks.")] = Path(
        "robust"
    ),
) -> None:
    """Train networks that provably stabilise a plant, and compare them with LQR and an unprojected one."""
    with reported():
        certificate = synthesize(_system(system))
        check_writable(out)
        console().print(
            f"The certificate holds: the robust gain gives V the decay rate {certificate.rate:.6g}, "
            f"and alpha is {certificate.system.alpha:g}.",
        )
        with progress_bars() as bars:
            progress = partial(_advance, bars, {})
            scores = compare(certificate, updates, ppo_steps, step, horizon, starts, states, seed, progress)
        console().print(report.table(scores))
        console().print(
            f"Costs are means over {starts:,} runs with actions held for {step:g} s. Peak V is the largest "
            "V/V(0) under the adversary. The least rate is that of V's decay under the worst disturbance at "
            f"{states:,} states; below alpha, a state is unsafe."
        )
        name = Path(system).stem
        files = {f"{name}.png": report.plot(scores, step, name)} | _results(name, certificate, scores)
        if rank() == 0:
            save({out / file: content for file, content in files.items()})
        console().print(f"Saved in {out}: {', '.join(files)}")


def _system(name: str) -> System:
    if name in EXAMPLES:
        return EXAMPLES[name]()
    if not Path(name).exists():
        raise ModelError(f"{name} is neither a file nor one of {', '.join(EXAMPLES)}")
    return read_system(name)


def _advance(bars: Progress, tasks: dict[str, TaskID], stage: str, share: float) -> None:
    if stage not in tasks:
        tasks[stage] = bars.add_task(stage, total=1)
        if bars.disable:
            bars.console.print(f"{stage}...")
    bars.update(tasks[stage], completed=share)


def _results(name: str, certificate: Certificate, scores: dict[str, Score]) -> dict[str, bytes]:
    buffers = {f"{name}-certificate.npz": (buffer := io.BytesIO())}
    np.savez(buffer, P=certificate.P, K=certificate.K, mu=certificate.mu)
    for key, ending in ("projected network", "network"), ("projected PPO", "ppo"):
        if key in scores and isinstance(policy := scores[key].controller, Policy):
            buffers[f"{name}-{ending}.pt"] = buffer = io.BytesIO()
            torch.save(policy.state_dict(), buffer)
    return {file: buffer.getvalue() for file, buffer in buffers.items()}


if __name__ == "__main__":
    app()
