"""The `graphopt` command. Each command loads the numerical stack only when it runs."""

import gc
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ..errors import ModelError, SolveError
from .problems import registered

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

AsJson = Annotated[
    bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")
]
Problem = Annotated[
    str, typer.Argument(help="A name from `graphopt list`, or file.py:name.", metavar="PROBLEM")
]
ControllerFile = Annotated[
    Path, typer.Argument(help="A controller.json, or a network.onnx.", metavar="CONTROLLER")
]
Seed = Annotated[int, typer.Option(min=0, help="Of the random starting weights.")]
Hidden = Annotated[str, typer.Option(help="The widths of the hidden layers, such as 10 or 8,8.")]
Verify = Annotated[bool, typer.Option(help="Verify the controller, and retrain it until it is proved.")]
CaseFile = Annotated[Path, typer.Argument(help="A MATPOWER case: a .m or a .mat file.", metavar="CASE")]
TablesFolder = Annotated[Path | None, typer.Option(help="A folder to save the tables in, as CSV.")]
FAILED, BAD_INPUT = 1, 2


class Terminal(StrEnum):
    AUTO = "auto"
    LQR = "lqr"
    NONE = "none"


TerminalOption = Annotated[
    Terminal | None,
    typer.Option(
        case_sensitive=False,
        help="auto: run for ever. lqr: derive a terminal cost and set. none: the horizon is the episode.",
        show_default="the problem's",
    ),
]


class NonlinearSolver(StrEnum):
    SCHUR = "schur"
    IPOPT = "ipopt"


class Precision(StrEnum):
    DOUBLE = "double"
    SINGLE = "single"


class Format(StrEnum):
    C = "c"
    ONNX = "onnx"
    JSON = "json"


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
        # Other ranks may be waiting for this one, unless it has not even loaded the solvers.
        if comm := sys.modules.get("graphopt.solvers.comm"):
            comm.end_job()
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


def _whole_numbers(text: str, option: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise ModelError(f"{option} needs whole numbers, such as 8,8, not {text!r}") from None


@app.command()
def train(
    problem: Problem,
    seed: Seed = 0,
    hidden: Annotated[
        str | None,
        typer.Option(help="The widths of the hidden layers, such as 10 or 8,8.", show_default="chosen"),
    ] = None,
    terminal: TerminalOption = None,
    initial_controller: Annotated[
        Path | None, typer.Option(help="A controller.json or an ONNX network to begin from, or to repair.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder for the results.", show_default="runs/PROBLEM")
    ] = None,
    time_limit: Annotated[
        float | None, typer.Option(min=0, help="The most seconds for training and verifying.")
    ] = None,
    verify: Verify = True,
    resume: Annotated[bool, typer.Option(help="Go on from an unfinished run in that folder.")] = True,
    as_json: AsJson = False,
) -> None:
    """Train a controller, prove it safe, and save it with a report. Ctrl-C keeps the best one so far."""
    with _reported(as_json):
        widths = None if hidden is None else _whole_numbers(hidden, "--hidden")
        options = {
            "hidden": widths,
            "seed": seed,
            "terminal": terminal and terminal.value,
            "time_limit": time_limit,
        }
        with _no_garbage_collection():
            from .train import run

        if not run(problem, out, as_json, resume, initial_controller, verify=verify, **options):
            raise typer.Exit(FAILED)


@app.command()
def verify(
    problem: Problem,
    controller: ControllerFile,
    time_limit: Annotated[
        float | None,
        typer.Option(min=0, help="The most seconds for a proof.", show_default="a fixed amount of work"),
    ] = None,
    between_samples: Annotated[
        bool,
        typer.Option("--between-samples", help="Try to decide for the differential equations themselves."),
    ] = False,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report to this file.")] = None,
    record: Annotated[
        bool, typer.Option("--record", help="Write the verdict into the controller's file.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Prove that a controller keeps the limits from every start, or find one where it does not."""
    with _reported(as_json):
        with _no_garbage_collection():
            from .verify import run

        if not run(problem, controller, time_limit, between_samples, report, record, as_json):
            raise typer.Exit(FAILED)


@app.command()
def compare(
    problem: Problem,
    seed: Seed = 0,
    hidden: Hidden = "10",
    terminal: TerminalOption = None,
    depths: Annotated[
        str | None, typer.Option(help="Also imitate with these numbers of layers, such as 4,6,8.")
    ] = None,
    starts: Annotated[
        int | None, typer.Option(min=1, help="Use two samples of so many starts, which makes NMPC quicker.")
    ] = None,
    verify: Verify = True,
    as_json: AsJson = False,
) -> None:
    """Compare NMPC, a network that imitates it, and one trained on the closed loop."""
    with _reported(as_json):
        widths, layers = (
            _whole_numbers(hidden, "--hidden"),
            _whole_numbers(depths, "--depths") if depths else (),
        )
        with _no_garbage_collection():
            from .compare import run

        options = {"depths": layers, "starts": starts, "terminal": terminal and terminal.value}
        if not run(problem, as_json, hidden=widths, seed=seed, verify=verify, **options):
            raise typer.Exit(FAILED)


@app.command()
def export(
    controller: ControllerFile,
    problem: Annotated[str | None, typer.Option(help="The problem that an ONNX network controls.")] = None,
    kind: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.C,
    out: Annotated[
        Path | None, typer.Option(help="The folder for the files.", show_default="the controller's")
    ] = None,
    name: Annotated[str, typer.Option(help="Of the files, and the C function's prefix.")] = "controller",
    precision: Annotated[
        Precision, typer.Option(case_sensitive=False, help="Whether the C computes in double or in float.")
    ] = Precision.DOUBLE,
    allow_violated: Annotated[
        bool, typer.Option("--allow-violated", help="Export a controller that is known to break a limit.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a controller as C99 with test vectors, as ONNX, or as a controller.json."""
    with _reported(as_json):
        with _no_garbage_collection():
            from .export import run

        run(controller, problem, kind, out or controller.parent, name, precision, allow_violated, as_json)


@app.command()
def pf(
    case: CaseFile,
    reactive_limits: Annotated[
        bool, typer.Option("--reactive-limits", help="Let go of voltages that need more Q than there is.")
    ] = False,
    out: TablesFolder = None,
    as_json: AsJson = False,
) -> None:
    """Run the AC power flow of a case as it stands: voltages, flows, and the limits that are exceeded."""
    with _reported(as_json):
        with _no_garbage_collection():
            from .opf import run_flow

        run_flow(case, reactive_limits, out, as_json)


_stochastic_option = partial(typer.Option, rich_help_panel="Two-stage stochastic dispatch")


@app.command()
def opf(
    case: CaseFile,
    solver: Annotated[NonlinearSolver, typer.Option(case_sensitive=False)] = NonlinearSolver.SCHUR,
    scenarios: Annotated[
        Path | None,
        _stochastic_option(
            help="A CSV file of loads, with any columns probability and Pmax_N for renewables."
        ),
    ] = None,
    samples: Annotated[
        int | None, _stochastic_option(help="Draw so many scenarios, in place of a file.")
    ] = None,
    spread: Annotated[
        float | None,
        _stochastic_option(help="Drawn loads lie within this share of the case's.", show_default="0.1"),
    ] = None,
    renewables: Annotated[
        str | None, _stochastic_option(help="The rows of generators whose output is drawn too, such as 3,5.")
    ] = None,
    ramp: Annotated[
        float | None,
        _stochastic_option(
            help="The share of its size by which a generator may move.", show_default="the case's, or 0.1"
        ),
    ] = None,
    shed_price: Annotated[
        float | None,
        _stochastic_option(help="Of lost load, in $/MWh.", show_default="100 times the dearest generator's"),
    ] = None,
    unseen: Annotated[
        Path | None,
        _stochastic_option(help="Other scenarios to try the schedule on.", show_default="drawn alike"),
    ] = None,
    assess: Annotated[
        bool, _stochastic_option(help="Compare with the schedule for the mean scenario.")
    ] = True,
    seed: Annotated[int, _stochastic_option(min=0, help="Of the scenarios that are drawn.")] = 0,
    out: TablesFolder = None,
    as_json: AsJson = False,
) -> None:
    """Solve an AC optimal power flow: dispatch, voltages, flows, binding limits and their prices."""
    with _reported(as_json):
        with _no_garbage_collection():
            from . import opf, stochastic

        drawing = {"spread": spread, "renewables": renewables and _whole_numbers(renewables, "--renewables")}
        drawing = {name: given for name, given in drawing.items() if given is not None}
        if drawing or any(given is not None for given in (scenarios, samples, unseen, ramp, shed_price)):
            sources = stochastic.Sources(scenarios, unseen, samples, drawing, seed)
            stochastic.run(case, sources, assess, solver, out, as_json, ramp=ramp, shed_price=shed_price)
        else:
            opf.run(case, solver, out, as_json)


proxy_app = typer.Typer(no_args_is_help=True, help="Learn a fast proxy for a case's AC optimal power flow.")
app.add_typer(proxy_app, name="proxy")
Device = Annotated[str, typer.Option(help="A PyTorch device, such as cuda.")]


@proxy_app.command("train")
def train_proxy(
    case: CaseFile,
    loads: Annotated[
        Path | None, typer.Option(help="A CSV file to train on, in place of random loads.")
    ] = None,
    spread: Annotated[
        float | None,
        typer.Option(help="Random loads lie within this share of the case's.", show_default="0.2"),
    ] = None,
    power_factor: Annotated[
        float | None,
        typer.Option(help="Draw power factors from this up to 1.", show_default="near the case's"),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Of training.", show_default="2000, or fewer for a large case")
    ] = None,
    time_limit: Annotated[float | None, typer.Option(min=0, help="The most seconds for those steps.")] = None,
    checks: Annotated[int, typer.Option(min=0, help="Compare with the solver on so many unseen loads.")] = 50,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Of the loads and the starting weights.")] = 0,
    device: Device = "cpu",
    out: Annotated[
        Path | None, typer.Option(help="The folder for proxy.json.", show_default="runs/CASE")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train a proxy with no labels, save it, and compare it with the solver."""
    with _reported(as_json):
        with _no_garbage_collection():
            from .proxy import train

        drawing = {"spread": spread, "power_factor": power_factor, "seed": seed}
        if not train(
            case, loads, out, checks, as_json, steps=steps, time_limit=time_limit, device=device, **drawing
        ):
            raise typer.Exit(FAILED)


@proxy_app.command("predict")
def predict_by_proxy(
    case: Annotated[Path, typer.Argument(help="The case that it was trained for.", metavar="CASE.m")],
    proxy: Annotated[Path, typer.Argument(help="A proxy.json, or its folder.", metavar="PROXY")],
    loads: Annotated[
        Path | None,
        typer.Argument(
            help="The columns scenario,bus,Pd,Qd, or Pd_1,Qd_1,Pd_2,... By default the case's own loads.",
            metavar="[LOADS.csv]",
        ),
    ] = None,
    repair: Annotated[bool, typer.Option(help="Solve from each prediction that fails its check.")] = True,
    device: Device = "cpu",
    out: TablesFolder = None,
    as_json: AsJson = False,
) -> None:
    """Predict a dispatch for each scenario of loads, check it, and repair it if it fails."""
    with _reported(as_json):
        with _no_garbage_collection():
            from .proxy import predict

        if not predict(case, proxy, loads, repair, device, out, as_json):
            raise typer.Exit(FAILED)


@app.command()
def scopf(
    case: CaseFile,
    k: Annotated[int, typer.Option("-k", help="The most devices that fail together.")] = 1,
    outages: Annotated[
        Path | None,
        typer.Option(help="The only outages to consider: a CSV file, or MATPOWER's change table."),
    ] = None,
    loading: Annotated[float, typer.Option(help="The most flow after an outage, in units of rateA.")] = 1.2,
    voltage_margin: Annotated[
        float, typer.Option(help="How far a voltage may leave its bounds after an outage, in p.u.")
    ] = 0.03,
    price: Annotated[
        float, typer.Option(help="What curing every violation is worth, in multiples of the plain cost.")
    ] = 50.0,
    rounds: Annotated[int, typer.Option(help="The most rounds of attack and defence.")] = 5,
    effort: Annotated[
        int | None,
        typer.Option(help="The outages of each size to search in a round.", show_default="by size"),
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option(help="The most outages of each size above 1 to count.", show_default="by size"),
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the search and the samples.")] = 0,
    solver: Annotated[NonlinearSolver, typer.Option(case_sensitive=False)] = NonlinearSolver.SCHUR,
    out: TablesFolder = None,
    as_json: AsJson = False,
) -> None:
    """Find a dispatch that withstands outages of up to K devices, and report those that still violate."""
    with _reported(as_json):
        with _no_garbage_collection():
            from .scopf import run

        options = {"price": price, "rounds": rounds, "effort": effort, "samples": samples, "seed": seed}
        run(case, k, outages, (loading, voltage_margin), solver, out, as_json, **options)


@app.command("list")
def list_problems(as_json: AsJson = False) -> None:
    """List the problems that can be trained by name."""
    names = sorted(registered())
    typer.echo(json.dumps({"problems": names}) if as_json else "\n".join(names))
