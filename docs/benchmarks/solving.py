"""Times the solver beside its peers. Name the parts to run, or none for all of them.

Each measurement has a process of its own, on one core for each rank. It counts building and solving the
model, but not imports or making the data.
"""

import json
import math
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

TWO_STAGE = "Estimation", "Reactor", "Network"
METHODS = "auto", "explicit", "clustering", "lbfgs"
CASADI = "casadi_sx", "casadi_mapped", "casadi_blockwise"
# At the same tolerance, IPOPT ends 2e-6 from the gas network's optimal objective, and graphopt 3e-7.
AGREEMENT = 2e-6
# What the model of many ranks assumes of a cluster's network.
LATENCY, BANDWIDTH, RANKS = 2e-6, 1e10, 1000


def _measure(name, size, form, solver, cores):
    from graphopt.solvers.comm import Communicator

    comm = Communicator.world()
    allowed = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [allowed[place] for place in cores or [comm.rank]])
    from chain_problem import chain
    from dispatch_problem import Dispatch
    from estimation_problem import Estimation
    from network_problem import Network
    from pyomo.contrib.solver.common.factory import SolverFactory
    from reactor_problem import Reactor
    from two_stage import IPOPT_OPTIONS

    from graphopt import prepare_kernels
    from graphopt.solvers import IpoptSolver, SchurSolver

    prepare_kernels()
    solver = IpoptSolver(IPOPT_OPTIONS) if solver == "ipopt" else SchurSolver(solver)
    chain(2).solve(solver)
    plug_in = SolverFactory("graphopt")
    classes = {problem.__name__: problem for problem in (Estimation, Reactor, Network, Dispatch)}
    problem = None if name == "chain" else classes[name](*size)
    comm.sum(0)
    began = time.perf_counter()
    built = chain(*size) if problem is None else getattr(problem, form)()
    building = time.perf_counter() - began
    if isinstance(built, float):
        result, building = {"objective": built, "iterations": problem.iterations}, 0.0
    elif form == "plain":
        found = plug_in.solve(built)
        result = {"objective": found.incumbent_objective, "iterations": None}
    else:
        solution = built.solve(solver)
        fields = "objective iterations method krylov_iterations compression timings messages message_bytes"
        result = {field: getattr(solution, field) for field in fields.split()}
    result["seconds"] = comm.max(time.perf_counter() - began)
    result["building"] = building
    result["megabytes"] = comm.sum(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    result["variables"] = problem and problem.variables
    if comm.rank == 0:
        print(json.dumps(result))


def run(name, size=(), form="template", solver="auto", ranks=1, cores=None):
    """Return one measurement. `cores` are places among the allowed cores, and by default the rank's own."""
    launcher = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks)] if ranks > 1 else []
    command = [
        *launcher,
        sys.executable,
        __file__,
        "--measure",
        json.dumps([name, size, form, solver, cores]),
    ]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def medians(cases, repeats=3):
    """For each case, its run of median time. The cases take turns, since the machine's speed drifts."""
    rounds = [[run(**case) for case in cases] for _ in range(repeats)]
    return [
        sorted(runs, key=lambda found: found["seconds"])[repeats // 2] for runs in zip(*rounds, strict=True)
    ]


def show(label, found, reference=None):
    line = f"{label:32}{found['seconds']:8.2f} s {found['megabytes']:6.0f} MB"
    line += f"  {found['iterations']} iterations  objective {found['objective']:.10g}"
    if reference:
        assert math.isclose(found["objective"], reference["objective"], rel_tol=AGREEMENT), line
        line += f"  ratio {found['seconds'] / reference['seconds']:.2f}"
    if found.get("krylov_iterations"):
        line += (
            f"  {found['method']}, {found['krylov_iterations']} Krylov, compression {found['compression']}"
        )
    print(line, flush=True)


def two_stage():
    for name in TWO_STAGE:
        ours, nodes, plain = medians(
            [{"name": name, "form": form} for form in ("template", "nodes", "plain")]
        )
        show(f"{name} add_scenarios", ours)
        for label, found in ("add_node", nodes), ("SolverFactory", plain):
            show(f"{name} {label}", found, ours)
            print(f"    without building the Pyomo model: {found['seconds'] - found['building']:.2f} s")
        for form in (*CASADI, "pyomo") if shutil.which("ipopt") else CASADI:
            show(f"{name} {form}", run(name, form=form), ours)


def fastest_peer():
    """One run of our fastest form, beside one of CasADi's."""
    for name in TWO_STAGE:
        show(f"{name} add_scenarios", ours := run(name))
        show(f"{name} casadi_blockwise", run(name, form="casadi_blockwise"), ours)


def methods():
    for name, size in (*((name, ()) for name in TWO_STAGE), ("chain", (10_000, 50)), ("Dispatch", ())):
        results = medians([{"name": name, "size": size, "solver": method} for method in METHODS])
        best = min(results, key=lambda found: found["seconds"])
        for method, found in zip(METHODS, results, strict=True):
            show(f"{name} {method}", found, best)


def first_stage():
    ours = run("Dispatch", solver="clustering")
    show("Dispatch clustering", ours)
    show("Dispatch casadi_blockwise", run("Dispatch", form="casadi_blockwise"), ours)


def long_chain():
    for size in (10_000, 1), (10_000, 50), (100_000, 50):
        ours, theirs = (run("chain", size, solver=solver) for solver in ("auto", "ipopt"))
        for label, found in ("SchurSolver", ours), ("IpoptSolver", theirs):
            show(f"{size} {label}", found, ours)
            print(
                f"    after compiling: {sum(found['timings'].values()) - found['timings']['compiling']:.2f} s"
            )


def many_ranks():
    """A step takes a + b S on one rank. On P ranks: a + b S / P, and two trees of messages a call."""
    for name, sizes, total in (
        ("Reactor", (32, 4000), 10**6),
        ("Network", (32, 2000), 10**6),
        ("Dispatch", (16, 200), 10**5),
    ):
        few, many, spread = run(name, sizes[:1]), run(name, sizes[1:]), run(name, sizes[1:], ranks=2)
        small, large = (found["seconds"] / found["iterations"] for found in (few, many))
        each = (large - small) / (sizes[1] - sizes[0])
        serial = small - each * sizes[0]
        calls, volume = (spread[key] / spread["iterations"] for key in ("messages", "message_bytes"))
        network = 2 * math.log2(RANKS) * (calls * LATENCY + volume / BANDWIDTH)
        speedups = {
            count: (serial + each * count) / (serial + each * count / RANKS + network)
            for count in (total // 10, total)
        }
        print(
            f"{name}, a step: {1e3 * serial:.1f} ms serial + {1e3 * each:.3f} ms a scenario; "
            f"{calls:.0f} calls, {volume / 1e3:.1f} kB. Modelled speed-up on {RANKS} ranks, by scenarios:",
            {count: round(speedup) for count, speedup in speedups.items()},
        )


def ten_million():
    for count in 8400, 84_000:
        found = run("Reactor", (count,))
        show(f"Reactor, {found['variables']:,} variables", found)


def robustness():
    sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
    import collection

    from graphopt.solvers import IpoptSolver, SchurSolver

    solved = [
        name for name in collection.PROBLEMS if collection.solve(name, IpoptSolver()).status == "optimal"
    ]
    print(f"IPOPT solves {len(solved)} of {len(collection.PROBLEMS)}")
    for method in METHODS:
        outcomes = {name: collection.solve(name, SchurSolver(method)) for name in collection.PROBLEMS}
        false = [
            name for name, outcome in outcomes.items() if outcome.status == "optimal" and not outcome.solved
        ]
        print(
            f"{method}: misses {[name for name in solved if not outcomes[name].solved]}; false optima {false}"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        _measure(*json.loads(sys.argv[2]))
    else:
        every = two_stage, fastest_peer, methods, first_stage, long_chain, many_ranks, ten_million, robustness
        parts = {part.__name__: part for part in every}
        for name in sys.argv[1:] or parts:
            print(f"== {name}", flush=True)
            parts[name]()
