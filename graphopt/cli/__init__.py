"""The `graphopt` command. Each command loads the numerical stack only when it runs."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from ..errors import ModelError, SolveError
from .problems import registered

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

AsJson = Annotated[
    bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")
]
FAILED, BAD_INPUT = 1, 2


@app.callback()
def main() -> None:
    """Graph-based optimisation, and neural controllers trained by it."""


@contextmanager
def _reported(as_json: bool) -> Iterator[None]:
    """Turn the errors that a user can act on into a message and an exit status."""
    try:
        yield
    except KeyboardInterrupt:
        typer.echo("Interrupted before the results were complete.", err=True)
        raise
    except (ModelError, SolveError, OSError) as error:
        from ..solvers.comm import Communicator

        if Communicator.world().rank == 0:
            typer.echo(f"Error: {error}", err=True)
            if as_json:
                typer.echo(json.dumps({"status": "error", "error": str(error)}))
        raise typer.Exit(FAILED if isinstance(error, SolveError) else BAD_INPUT) from None


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Modules are never garbage, and scanning them again and again takes a quarter of a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@app.command()
def train(
    problem: Annotated[
        str, typer.Argument(help="A name from `graphopt list`, or file.py:name.", metavar="PROBLEM")
    ],
    seed: Annotated[int, typer.Option(min=0, help="Of the random starting weights.")] = 0,
    hidden: Annotated[str, typer.Option(help="The widths of the hidden layers, such as 10 or 8,8.")] = "10",
    out: Annotated[
        Path | None, typer.Option(help="The folder for the results.", show_default="runs/PROBLEM")
    ] = None,
    time_limit: Annotated[
        float | None, typer.Option(min=0, help="Stop after this many seconds of training.")
    ] = None,
    verify: Annotated[
        bool, typer.Option(help="Proofs are not implemented: the controller is unverified either way.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Train a controller, and save it as controller.json with a plot. Ctrl-C keeps the best one so far."""
    with _reported(as_json):
        try:
            widths = tuple(map(int, hidden.split(",")))
        except ValueError:
            raise ModelError(f"--hidden needs whole numbers, such as 8,8, not {hidden!r}") from None
        with _no_garbage_collection():
            from .train import run

        if not run(problem, widths, seed, out, time_limit, verify, as_json):
            raise typer.Exit(FAILED)


@app.command("list")
def list_problems(as_json: AsJson = False) -> None:
    """List the problems that can be trained by name."""
    names = sorted(registered())
    typer.echo(json.dumps({"problems": names}) if as_json else "\n".join(names))
