"""What a controller's file and its exports say of the sampling time, the problem and the verdict."""

import json
import subprocess
from dataclasses import replace

import onnx
import pytest
from checks import run_python
from plants import constant_controller
from typer.testing import CliRunner

from graphopt import ModelError
from graphopt.cli import app
from graphopt.control import (
    Controller,
    ControlProblem,
    changes_since,
    export_c,
    export_onnx,
    verify,
    write_report,
)

NAME = 'x */ "??/\n\\'
PLANTS = """
from dataclasses import replace
import pyomo.environ as pyo
from graphopt.control import ControlProblem
def make(following, horizon=2, top=1, initial=(-0.5, 0.5)):
    return ControlProblem({"x": (None, top)}, {"u": (-0.01, 0.01)}, lambda x, u: {"x": following(x.x) + u.u},
                          lambda x, u: x.x**2 + u.u**2, horizon=horizon, initial={"x": initial},
                          integrator="discrete")
calm, growing, wild = make(lambda x: x / 2), make(lambda x: 1.2 * x), make(lambda x: -1e200 * x**2, top=None)
episode = replace(growing, terminal="none")
# Its peak lies on the test starts, and between the training starts.
peaked = make(lambda x: x / 2 + 2 * pyo.exp(-((x - 41 / 81) / 1e-3) ** 2), horizon=1, initial=(0, 1))
"""


def plant(pole=-1.0, **changes):
    statement = {
        "states": {NAME: (-2, 2)},
        "inputs": {"u": (-1, 1)},
        "dynamics": lambda x, u: {NAME: pole * x[0] + u.u},
        "stage_cost": lambda x, u: x[0] ** 2,
        "constraints": lambda x, u: x[0] <= 1.5,
        "initial": {NAME: (-1, 1)},
        "dt": 0.25,
        "horizon": 4,
    }
    return ControlProblem(**statement | changes)


def verified(problem):
    controller = constant_controller(problem, 0)
    return controller.with_verdict(verify(problem, controller))


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({}, []),
        ({"stage_cost": lambda x, u: u.u**2}, []),
        ({"pole": -1 - 1e-12}, ["dynamics"]),
        ({"integrator": "euler"}, ["dynamics"]),
        ({"dt": 0.5}, ["sampling time"]),
        ({"horizon": 5}, ["horizon"]),
        ({"constraints": lambda x, u: x[0] <= 1.4}, ["limits"]),
        ({"states": {NAME: (-2, 1.9)}}, ["limits"]),
        ({"soft": {NAME: 1.0}}, ["limits"]),
        ({"initial": {NAME: (-1, 1.1)}}, ["starts"]),
    ],
)
def test_a_saved_verdict_tells_which_parts_of_a_problem_have_changed(changes, parts, tmp_path):
    verified(plant()).save(tmp_path / "c.json")
    loaded = Controller.load(tmp_path / "c.json")
    assert (loaded.dt, loaded.verdict.status, loaded.verdict.problem.bounds) == (
        0.25,
        "proved",
        {NAME: [-2, 2]},
    )
    assert changes_since(loaded.verdict, plant(**changes)) == parts


def test_a_verdict_stays_with_its_own_weights(tmp_path):
    problem, path = plant(), tmp_path / "c.json"
    controller, other = verified(problem), constant_controller(problem, 0.99)
    verdict = verify(problem, controller)
    assert replace(controller, layers=other.layers).verdict is None
    with pytest.raises(ModelError, match="another controller"):
        other.with_verdict(verdict)
    content = json.loads(controller.to_json())
    path.write_text(json.dumps(content, sort_keys=True))
    assert Controller.load(path).verdict == controller.verdict
    path.write_text(json.dumps(json.loads(other.to_json()) | {"verdict": content["verdict"]}))
    with pytest.raises(ModelError, match="checksum"):
        Controller.load(path)
    assert "another sampling time, 0.25" in verify(plant(dt=0.5), controller).statement
    write_report(tmp_path / "r.html", plant(pole=1.0), controller, verdict)
    assert "Violated" in (tmp_path / "r.html").read_text("utf-8")


@pytest.mark.parametrize("status", ["proved", "violated", "unverified"])
def test_an_export_says_what_was_proved(status, tmp_path):
    problem = plant(1.0 if status == "violated" else -1.0)
    controller = constant_controller(problem, 0) if status == "unverified" else verified(problem)
    if status == "violated":
        for export in export_c, export_onnx:
            with pytest.raises(ModelError, match=r"(?s)Violated.*allow_violated"):
                export(controller, tmp_path / "refused")
        assert not list(tmp_path.iterdir())
    words = {"proved": "Proved: on the RK4", "violated": "Violated: ", "unverified": "Nothing is proved"}[
        status
    ]
    header, _, _ = export_c(controller, tmp_path, allow_violated=True)
    assert words in header.read_text()
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "controller.h"\n'
        'int main(void) { printf("%s %g", CONTROLLER_VERDICT, CONTROLLER_SAMPLING_TIME); return 0; }\n'
    )
    subprocess.run(["gcc", "-std=c99", "-Wall", "-Werror", "main.c"], cwd=tmp_path, check=True)
    assert subprocess.run(tmp_path / "a.out", capture_output=True, text=True).stdout == f"{status} 0.25"
    model = onnx.load(export_onnx(controller, tmp_path / "c.onnx", allow_violated=True))
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert (metadata["dt"], metadata["verdict"]) == (0.25, status) and words in metadata["statement"]
    assert metadata["problem"] == (controller.verdict and controller.verdict.problem.model_dump())


def test_the_commands_fail_whenever_they_have_seen_a_limit_broken(tmp_path, monkeypatch):
    def invoke(line):
        run = CliRunner().invoke(app, [*line.split(), "--json"])
        return run.exit_code, json.loads(run.stdout)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.py").write_text(PLANTS)
    code, said = invoke("train p.py:peaked --no-verify --hidden 1 --out .")
    assert (code, said["verdict"], said["training_violation"]) == (1, "violated", 0)
    assert invoke("export controller.json")[0] == 2
    code, said = invoke("export controller.json --allow-violated")
    assert (code, said["verdict"]) == (0, "violated")

    before = (tmp_path / "controller.json").read_bytes()
    code, said = invoke("verify p.py:growing controller.json")
    assert (code, said["verdict"], said["flags"][-1][:14]) == (1, "violated", "Breaks a limit")
    code, said = invoke("verify p.py:episode controller.json")
    assert (code, said["scope"], said["flags"][-1][:14]) == (1, "horizon", "Breaks a limit")
    code, said = invoke("verify p.py:wild controller.json")
    assert (code, said["verdict"]) == (1, "violated") and "overflows" in said["statement"]
    assert (tmp_path / "controller.json").read_bytes() == before
    code, said = invoke("verify p.py:calm controller.json --record")
    assert (code, said["changes"]) == (0, ["dynamics", "horizon", "starts"])
    assert invoke("export controller.json")[1]["verdict"] == "proved"


def test_each_rank_saves_its_own_controller(tmp_path):
    script = (
        "import sys\nfrom graphopt.control import Network\nfrom graphopt.solvers import rank\n"
        "network = Network({'x': (0, 1)}, {'u': (0, 1)}, 1 + rank())\n"
        "network.controller(network.initial_weights()).save(f'{sys.argv[1]}/{rank()}.json')\n"
    )
    assert run_python("-c", script, tmp_path, ranks=2).returncode == 0
    assert [len(Controller.load(tmp_path / f"{rank}.json").layers[0].biases) for rank in (0, 1)] == [1, 2]
