"""`graphopt proxy`."""

import math
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..errors import ModelError
from ..io.results import check_writable, save
from ..power import read_case
from ..power.network import PowerNetwork
from ..solvers import interrupts, rank
from .output import console, print_json, progress
from .tables import MOST_ROWS, deliver

try:
    from ..power import proxy
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModelError('A proxy needs PyTorch. In the graphopt folder, run: pip install ".[layers]"') from None


def train(
    file: Path, loads: Path | None, out: Path | None, checks: int, as_json: bool, **options: Any
) -> bool:
    """Whether some unseen loads got a feasible prediction, if any were tried."""
    network, log = PowerNetwork(case := read_case(file)), console(stderr=True)
    drawing = {name: value for name in ("spread", "power_factor") if (value := options.pop(name)) is not None}
    if loads is None:
        known, unseen = None, proxy.sample_loads(network, checks, **drawing, seed=options["seed"] + 1)
    elif drawing:
        raise ModelError("--spread and --power-factor are for drawing loads, so they do not go with --loads")
    else:
        both = np.random.default_rng(options["seed"]).permutation(
            proxy.read_loads(loads, network)[:2], axis=1
        )
        count = min(checks, both.shape[1] // 5)
        if checks and not count:
            log.print("With fewer than 5 scenarios, none is held out to check the proxy")
        known, unseen = (both[0, count:], both[1, count:]), (both[0, :count], both[1, :count])
    path = (out or Path("runs", case.name)) / "proxy.json"
    check_writable(path.parent)
    log.print(f"Training a proxy for {case}. Ctrl-C keeps it as it stands")
    latest = proxy.TrainingProgress(0, 0.0, 0.0, math.nan, math.nan)
    stop = interrupts.Interrupt()
    with progress("Solving for the mean loads") as say, ExitStack() as stack:

        def show(now: proxy.TrainingProgress) -> bool:
            nonlocal latest, stop
            if (latest := now).step == 1:
                # Until now there was nothing to keep.
                stop = stack.enter_context(interrupts.deferred())
            say(
                f"{now.seconds:5.0f} s  {now.share:4.0%} done  step {now.step}  "
                f"{now.feasible:.0%} of the loads served, at {now.cost:,.0f} $/h"
            )
            return stop.pending

        trained = proxy.train(case, known, callback=show, **drawing, **options)
    if rank() == 0:
        save({path: trained.encoded()})
    timed_out = options["time_limit"] is not None and latest.seconds >= options["time_limit"]
    ending = "interrupted" if stop.pending else "time_limit" if timed_out else "trained"
    found = None
    if len(unseen[0]) and not stop.pending:
        log.print(f"Saved {path}. Comparing it with the solver on {len(unseen[0])} unseen loads")
        found = trained.assess(*unseen)
    if as_json:
        summary = {"status": ending, "steps": latest.step, "seconds": latest.seconds}
        print_json(summary | {"assessment": found, "proxy": path})
    else:
        console().print(f"{ending.replace('_', ' ')}: {latest.step} steps in {latest.seconds:.0f} s")
        if found:
            console().print(
                f"Of {found.samples} unseen loads, {found.solvable} can be served, and {found.feasible} "
                "predictions are feasible with no repair"
            )
        if found and math.isfinite(found.mean_gap):
            console().print(
                f"They cost {found.mean_gap:z.3%} above the optimum, and {found.worst_gap:z.3%} at worst"
            )
        console().print(f"Saved {path}")
    return found is None or found.feasible > 0


def predict(
    case: Path, file: Path, loads: Path | None, repair: bool, device: str, out: Path | None, as_json: bool
) -> bool:
    """Whether every scenario has a feasible dispatch."""
    trained = proxy.Proxy.load(file, case, device)
    network = trained.network
    own = network.buses["Pd"].to_numpy(), network.buses["Qd"].to_numpy(), ["1"]
    Pd, Qd, names = own if loads is None else proxy.read_loads(loads, network)
    if out is not None:
        check_writable(out)
    with progress(f"Predicting for {len(names)} scenarios") as say:
        found = trained.predict(
            Pd, Qd, repair, callback=lambda done, count: say(f"Repairing {done + 1} of {count}")
        )
    tables, passed = found.tables(names), bool(found.is_feasible.all())
    figures = {"status": "feasible" if passed else "not_feasible", "counts": Counter(found.status)}
    deliver(tables, out, as_json, figures, lambda: _summary(found, tables["scenarios"]))
    return passed


def _summary(found: proxy.Prediction, scenarios: pd.DataFrame) -> str:
    counts = Counter(found.status).most_common()
    lines = [f"{found.network.case}", ", ".join(f"{count} {status}" for status, count in counts)]
    if strange := int((~found.is_familiar).sum()):
        lines.append(
            f"{strange} with loads beyond those of training, whose costs may be far from the optimum"
        )
    # Those that need attention come first.
    shown = scenarios.iloc[np.argsort(found.is_feasible, kind="stable")[:MOST_ROWS]]
    forms = {"cost": "{:,.2f}".format, "mismatch": "{:.1e}".format, "violation": "{:.1e}".format}
    return "\n".join([*lines, "", shown.reset_index().to_string(index=False, formatters=forms), ""])
