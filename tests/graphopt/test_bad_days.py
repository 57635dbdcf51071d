"""Ctrl-C, killed runs, full disks, damaged caches, shared folders, and input that is too large."""

import errno
import importlib.util
import io
import json
import os
import re
import signal
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import known_problems
import numpy as np
import pytest
from checks import run_python
from grids import grid_text
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from graphopt import CheckpointError, ModelError
from graphopt.cli import app
from graphopt.control import Controller, ControlProblem, compare, train
from graphopt.control.training import checkpoint
from graphopt.control.training.multistart import Multistart
from graphopt.io import atomic, read_series, save
from graphopt.models.robust.reading import read_system
from graphopt.power import read_case
from graphopt.power.network import PowerNetwork
from graphopt.power.proxy import Proxy, read_loads
from graphopt.solvers import BendersSolver, IpoptSolver, SchurSolver, kernel_cache

SUPPORT = Path(known_problems.__file__).parent
STORED = SUPPORT.with_name("stored")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield tmp_path
    signal.signal(signal.SIGINT, earlier)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("solver", [SchurSolver, IpoptSolver, BendersSolver])
def test_ctrl_c_is_not_lost_in_the_last_iteration(solver):
    last = known_problems.farmer().graph.solve(solver()).iterations

    def press(now):
        if now.iteration == last:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        known_problems.farmer().graph.solve(solver(), callback=press)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_all_ranks_see_one_ranks_ctrl_c_and_end_with_a_killed_one():
    code = """
import os, signal, known_problems
from graphopt.graph.solving.session import Session
from mpi4py import MPI

signal.signal(signal.SIGINT, signal.default_int_handler)
read = Session.read
for number in signal.SIGINT, signal.SIGKILL:
    def read_badly(*arguments):
        if MPI.COMM_WORLD.rank == 1:
            signal.raise_signal(number)
        return read(*arguments)

    Session.read = read_badly
    try:
        known_problems.farmer().graph.solve()
    except KeyboardInterrupt:
        print("caught by", MPI.COMM_WORLD.allreduce(1), flush=True)
        MPI.COMM_WORLD.barrier()
"""
    run = run_python("-c", code, ranks=2, cwd=SUPPORT)
    assert run.returncode != 0 and "caught by 2" in run.stdout


def test_a_full_disk_leaves_the_earlier_results_as_they_were(folder, monkeypatch):
    save({folder / "a.csv": b"old a", folder / "b.csv": b"old b"})
    before, outcomes = contents(folder), iter([lambda: None, no_space])
    monkeypatch.setattr(os, "fsync", lambda _: next(outcomes)())
    with pytest.raises(OSError, match=r"No space.*b\.csv"):
        save({folder / "a.csv": b"new a", folder / "b.csv": b"new b"})
    assert contents(folder) == before


def test_ctrl_c_waits_until_all_the_files_are_in_place(folder, monkeypatch):
    def rename(source, target):
        os.replace(source, target)
        if target.name == "a":
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Path, "replace", rename)
    with pytest.raises(KeyboardInterrupt):
        save({folder / "a": b"a", folder / "b": b"b"})
    assert contents(folder) == {"a": b"a", "b": b"b"}


def test_runs_that_share_a_folder_neither_lose_nor_mix_their_files(folder):
    barrier = threading.Barrier(8, timeout=60)

    def run(number):
        barrier.wait()
        save({folder / name: b"%d" % number for name in ("a.csv", "b.csv")})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(32)))
    found = contents(folder)
    assert sorted(map(int, found.values())) == sorted(2 * list(range(32)))
    assert all(content == found["a" + name[1:]] for name, content in found.items())


def test_the_lock_of_a_killed_run_is_taken_over(folder, monkeypatch):
    monkeypatch.setattr(atomic, "_STALE_LOCK_SECONDS", 0.05)
    (folder / ".graphopt.lock").touch()
    save({folder / "a": b"a"})
    assert contents(folder) == {"a": b"a"}


@pytest.fixture
def load_kernel(folder, monkeypatch):
    """Each call is as a new run, for which the kernel multiplies by this factor."""
    monkeypatch.setattr(kernel_cache.config, "CACHE_DIR", str(folder / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    kernel_cache._warn_once.cache_clear()

    def load(factor=2):
        (file := folder / "kernel.py").write_text(f"def scaled(x):\n    return {factor} * x\n")
        spec = importlib.util.spec_from_file_location("kernel", file)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        monkeypatch.setitem(sys.modules, "kernel", module)
        return kernel_cache.cached_njit()(module.scaled)

    return load


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage", [lambda c: c[: len(c) // 2], lambda c: c[: len(c) // 4] + bytes(40) + c[len(c) // 4 + 40 :]]
)
def test_a_damaged_kernel_is_compiled_and_saved_again(folder, load_kernel, ending, damage):
    load_kernel()(1.5)
    (file,) = folder.rglob(f"*.{ending}")
    file.write_bytes(damage(file.read_bytes()))
    for hits in 0, 1:
        assert (kernel := load_kernel())(1.5) == 3 and len(kernel.stats.cache_hits) == hits


def test_an_index_that_points_to_other_code_is_not_followed(folder, load_kernel):
    assert (load_kernel()(1.5), load_kernel()(2)) == (3, 4)
    first, second = sorted(folder.rglob("*.nbc"))
    # Two runs have taken the same number, and then the code for a new source has not been written.
    second.write_bytes(old := first.read_bytes())
    assert repr(load_kernel()(2)) == "4" and load_kernel(30)(1.5) == 45
    first.write_bytes(old)
    assert load_kernel(30)(1.5) == 45


def test_a_kernel_is_compiled_again_when_one_that_it_calls_changes(folder, load_kernel, monkeypatch):
    (package := folder / "upgraded").mkdir()
    monkeypatch.syspath_prepend(folder)
    start = "from graphopt.solvers import cached_njit\n@cached_njit()\n"
    (package / "outer.py").write_text(f"from .inner import inner\n{start}def outer(x): return inner(x)")
    for factor, hits in (2, 0), (2, 1), (3, 0):
        (package / "inner.py").write_text(f"{start}def inner(x): return {factor} * x")
        for name in "upgraded", "upgraded.outer", "upgraded.inner":
            sys.modules.pop(name, None)
        kernel = importlib.import_module("upgraded.outer").outer
        assert kernel(1) == factor and len(kernel.stats.cache_hits) == hits


def test_a_cache_that_cannot_be_written_is_still_read(load_kernel, monkeypatch):
    load_kernel()(1.5)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: no_space())
    monkeypatch.setattr(os, "makedirs", lambda *_, **__: no_space())
    monkeypatch.setattr(os, "replace", no_space)
    assert (kernel := load_kernel())(1.5) == 3 and kernel.stats.cache_hits
    with pytest.warns(UserWarning, match="NUMBA_CACHE_DIR"):
        assert kernel(2) == 4


def plant(gain=1.0, weight=0.01):
    return ControlProblem(
        {"x": (-1, 1)},
        {"u": (-1, 1)},
        lambda x, u: {"x": x.x + gain * u.u},
        lambda x, u: weight * x.x**2 + u.u**2,
        dt=0.1,
        horizon=5,
        initial={"x": (-0.9, 0.9)},
    )


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("terminal", "is_due"),
    [
        ("none", lambda now: now.attempt == 2),
        ("none", lambda now: now.round > 0),
        ("auto", lambda now: now.iteration == 3),
    ],
)
def test_a_killed_training_goes_on_where_it_was(folder, monkeypatch, terminal, is_due):
    monkeypatch.setattr(checkpoint, "_SECONDS_BETWEEN_WRITES", 0)
    before, after, options = [], [], {"hidden": 2, "starts": [[-0.5], [0.0], [0.5]], "terminal": terminal}

    def kill(now):
        before.append(now)
        if is_due(now):
            (folder / "left.json").write_bytes((folder / "c.json").read_bytes())
            raise Killed

    with pytest.raises(Killed):
        train(plant(), checkpoint="c.json", callback=kill, **options)
    result = train(plant(), checkpoint="left.json", callback=after.append, **options)
    last, first = before[-1], after[0]
    assert (first.iteration, first.attempt, first.round) == (last.iteration + 1, last.attempt, last.round)
    assert first.cost == pytest.approx(last.cost)
    assert result.resumed and result.verdict.status == "proved"


def test_a_checkpoint_of_another_run_is_refused_and_left_alone(folder):
    options = {"problem": plant(), "hidden": 2, "verify": False, "checkpoint": "c.json"}
    train(**options, callback=lambda _: True)
    saved = (file := folder / "c.json").read_bytes()
    problems = plant(1.01), replace(plant(), horizon=6), replace(plant(), terminal_cost=lambda x: x.x**2)
    changes = {"hidden": 3}, {"seed": 1}, {"starts": [[0.1]]}, *({"problem": other} for other in problems)
    for change in changes:
        with pytest.raises(CheckpointError, match=f"differs in its.* {next(iter(change))}"):
            train(**options | change)
    assert file.read_bytes() == saved
    for damaged in saved[:-9], saved.replace(b'"attempt":1', b'"attempt":2'), b"":
        file.write_bytes(damaged)
        with pytest.raises(CheckpointError, match="damaged"):
            train(**options)


def test_an_interrupted_comparison_gives_no_table(monkeypatch):
    monkeypatch.setattr(Multistart, "run", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        compare(plant(weight=10), 1, starts=2, verify=False)


def test_training_outlasts_a_full_disk(monkeypatch):
    monkeypatch.setattr(checkpoint, "write_atomically", no_space)
    with pytest.warns(UserWarning, match="No space"):
        assert train(plant(), 2, verify=False, checkpoint="c.json").feasible


def test_the_command_resumes_and_keeps_a_controller_whose_report_is_interrupted(folder, monkeypatch):
    command = importlib.import_module("graphopt.cli.train")

    def press(*_):
        raise KeyboardInterrupt

    def run(gain, *more):
        monkeypatch.setattr(command, "load_problem", lambda _: ("plant", plant(gain, 10)))
        return CliRunner().invoke(app, ["train", "plant", "--hidden", "2", "--out", "o", *more])

    with monkeypatch.context() as patch:
        patch.setattr(command, "ControllerReport", press)
        assert run(2, "--time-limit", "0").exit_code == 130
        Controller.load("o/controller.json")
        assert "Going on" not in run(2, "--time-limit", "0", "--no-resume").stderr
        assert "differs in its problem" in run(1, "--time-limit", "0").stderr
    report = json.loads(run(1, "--json").stdout)
    assert (report["resumed"], report["verdict"]) == (True, "proved")
    assert not list(folder.glob("o/*.checkpoint.json"))


def read_load(path):
    return read_series(path, {"load": []}, zone="America/New_York")


@cache
def grid():
    Path("grid.m").write_text(grid_text(300, 0))
    return PowerNetwork(read_case("grid.m"))


def read_scenarios(path):
    return read_loads(path, grid())


def read_proxy(path):
    return Proxy.load(path, grid().case)


def archive(shape, megabytes):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped:
        header = {"descr": "<f8", "fortran_order": False, "shape": shape}
        with zipped.open("A.npy", "w") as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.write(bytes(megabytes * 2**20))
    return content.getvalue()


@contextmanager
def memory_cap(spare=2**30):
    resource = pytest.importorskip("resource")
    earlier = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, earlier)


WIDE = "a=1;" + "a=+[a a];" * 17
ROW = "2017-01-01 00:00,5\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    ("read", "make", "cause"),
    [
        *(
            (read, None, "larger than")
            for read in (read_case, read_load, read_system, Controller.load, read_scenarios)
        ),
        (read_scenarios, lambda: "hour,bus,Pd\n" + "".join(f"{at},4,1\n" for at in range(70_000)), "limit"),
        (read_scenarios, lambda: "Pd_1" + "," * 10**6, "limit"),
        (read_proxy, lambda: "[" + "{}," * 10**6 + "{}]", "limit"),
        (read_case, lambda: WIDE + "a=+[a a];" * 40, "limit"),
        (read_case, lambda: WIDE + "b=a(a,a);", "limit"),
        (read_case, lambda: WIDE + "b=a(a,1)+a;", "limit"),
        (read_case, lambda: WIDE + "a(a,a)=1;", "limit"),
        (read_case, lambda: "%{\n" * 10**5, "has no %}"),
        (read_case, lambda: "a" + " " * 10**6 + "b" + "." * 10**6, "cannot apply"),
        (read_case, lambda: "a=" + "9" * 400, "cannot apply"),
        (read_load, lambda: "(" * 10**5, "limit"),
        (read_load, lambda: "time,load" + ",x" * 900 + "\n" + ROW * 10**4, "limit"),
        (read_load, lambda: "date;hour;minute;load\n2017-01-01;1;1e30;5", "not a minute"),
        (read_system, lambda: json.dumps({"A": 1, "B": [1] * 10**5, "G": 1, "C": 1}), "limit"),
        (read_system, lambda: json.dumps(dict.fromkeys("ABGC", ["x" * 10**6] + [1] * 999)), "real numbers"),
        (read_system, lambda: archive((2**11, 2**11), 33), "expands"),
        (read_system, lambda: archive((2**20, 2**20), 0), "not an archive"),
        (Controller.load, lambda: '{"states":[' + "{}," * 10**6 + "{}]}", "limit"),
        (Controller.load, lambda: "[" * 90_000, "not valid JSON"),
    ],
)
def test_input_that_would_take_too_much_is_refused(folder, read, make, cause):
    path = Path("/dev/zero")
    if content := make and make():
        path = folder / ("a.npz" if isinstance(content, bytes) else "a")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with memory_cap(), pytest.raises(ModelError, match=re.escape(cause)):
        read(path)


WORDS = ["", "0", "-1", "1e308", "NaN", "null", "9" * 400, "[]", "...", "%{\n", "25", *"[](){}\"',;:=\n é"]


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (read_case, grid_text(3, 0) + "\nif 1\nmpc.bus(:, [3 4]) = mpc.bus(:, [3 4]) / 1e3;\nend"),
        (read_load, "date;hour;minute;load\n05.11.2017;1;0;5,5\n05.11.2017;25;30;6\n"),
        (read_system, json.dumps({"A": [[0, 1], [2, 0]], "B": [0, 1], "G": [1, 0], "C": [1, 0], "R": 1})),
        (Controller.load, json.dumps(json.loads((STORED / "controller_version1.json").read_text()))),
        (read_scenarios, "hour;bus;Pd (kW);Qd (kvar)\n1;4;5,5;1\n2;4;6;0\n"),
        (read_scenarios, "name,Pd_4,Qd_4\na,5.5,1\nb,6,0\n"),
    ],
    ids=["case", "series", "system", "controller", "long", "wide"],
)
def test_a_damaged_file_is_read_or_refused(folder, read, text):
    tokens = re.findall(r"\w+|.", text, re.DOTALL)
    (path := folder / "file").write_text(text)
    read(path)

    @settings(max_examples=80)
    @given(st.dictionaries(st.integers(0, len(tokens) - 1), st.sampled_from(WORDS), min_size=1, max_size=3))
    def check(changes):
        path.write_text("".join(changes.get(place, token) for place, token in enumerate(tokens)), "utf-8")
        with suppress(ModelError):
            read(path)

    check()
