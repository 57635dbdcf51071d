import json
import signal
import subprocess
import sys

import pytest
from checks import controller_from_file, run_python, tank_score
from typer.testing import CliRunner

from graphopt.cli import app

PLANT = """
from graphopt.control import ControlProblem
print("a line that must not get into the JSON")
def make(limit=1):
    return ControlProblem({"x": (-1, 1)}, {"u": (-limit, limit)}, lambda x, u: {"x": x.x + u.u},
                          lambda x, u: x.x**2 + u.u**2, dt=0.1, horizon=5, initial={"x": (-0.9, 0.9)})
problem, weak = make(), make(0.01)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plant.py").write_text(PLANT)
    (tmp_path / "broken.py").write_text("import math\nproblem = undefined")
    return tmp_path


def invoke(*arguments):
    return CliRunner().invoke(app, arguments)


def test_train_quadtank_reports_beside_the_paper(folder):
    run = run_python("-m", "graphopt", "train", "quadtank", "--terminal", "none")
    assert run.returncode == 0, run.stderr
    controller = controller_from_file(folder / "runs/quadtank/controller.json")
    (cost, violation), (test_cost, test_violation) = tank_score(controller), tank_score(controller, 4)
    assert cost <= 582.29 and test_cost <= 488.95 and violation == test_violation == 0
    assert tank_score(controller, 13)[1] == 0
    for expected in (
        f"{cost:.5g}",
        f"{test_cost:.5g}",
        f"{test_violation:.3g}",
        "582.29",
        "488.95",
        "Converged to a local optimum",
        "Proved",
        "for all time",
        "Drifts",
    ):
        assert expected in run.stdout
    assert "iteration" in run.stderr
    assert (folder / "runs/quadtank/trajectories.png").read_bytes().startswith(b"\x89PNG")


def test_ctrl_c_keeps_the_best_controller(folder):
    command = [
        sys.executable,
        "-m",
        "graphopt",
        "train",
        "quadtank",
        "--hidden",
        "16,16",
        "--terminal",
        "none",
        "--out",
        "o",
        "--json",
    ]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if "iteration" in line)
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate(timeout=120)[0])
    assert report["status"] == "interrupted"
    assert tank_score(controller_from_file(folder / "o/controller.json"))[0] == pytest.approx(
        report["training_cost"]
    )


def test_a_users_file_with_json_and_no_result_is_overwritten(folder):
    # Without a terminal cost, this unstable plant breaks a limit after its short horizon.
    settling = "--out", "o", "--terminal", "lqr"
    first = invoke("train", "plant.py:make", "--json", "--hidden", "2,2", "--no-verify", *settling)
    assert (first.exit_code, json.loads(first.stdout)["verdict"]) == (0, "unknown")
    earlier = (folder / "o/controller.json").read_bytes()
    assert invoke("train", "plant.py", *settling).exit_code == 0
    assert (
        (folder / "o/controller.1.json").read_bytes()
        == earlier
        != (folder / "o/controller.json").read_bytes()
    )


def test_under_mpi_one_rank_prints_and_writes(folder):
    run = run_python("-m", "graphopt", "train", "plant.py:problem", "--json", ranks=2)
    assert json.loads(run.stdout)["status"] == "optimal"
    assert sorted(path.name for path in (folder / "runs/plant").iterdir()) == [
        "controller.json",
        "report.html",
        "trajectories.png",
    ]


def test_a_time_limit_saves_a_controller_and_fails_if_it_is_infeasible(folder):
    run = invoke("train", "quadtank", "--time-limit", "0", "--json")
    report = json.loads(run.stdout)
    assert (run.exit_code, report["status"], report["verdict"]) == (1, "time_limit", "violated")
    assert tank_score(controller_from_file(report["controller"]))[1] == pytest.approx(
        report["training_violation"]
    )


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["quadtnak"], 2, "quadtank, reactor, or file.py"),
        (["missing.py:problem"], 2, "missing.py"),
        (["plant.py:nothing"], 2, "does not define 'nothing'"),
        (["broken.py"], 2, "broken.py, line 2: NameError"),
        (["plant.py:__name__"], 2, "not a ControlProblem"),
        (["quadtank", "--hidden", "ten"], 2, "--hidden"),
        (["quadtank", "--hidden", "0"], 2, "positive whole numbers"),
        (["quadtank", "--out", "plant.py"], 2, "plant.py"),
        (["plant.py:weak", "--hidden", "1", "--terminal", "none"], 1, "No controller was found"),
    ],
)
def test_errors(arguments, status, cause):
    run = invoke("train", *arguments)
    assert run.exit_code == status
    assert cause in run.stderr


def test_list_and_help_leave_the_numerical_stack_unloaded():
    assert "quadtank" in json.loads(invoke("list", "--json").stdout)["problems"]
    run = run_python("-X", "importtime", "-m", "graphopt", "--help")
    assert "train" in run.stdout and "numpy" not in run.stderr


def test_verify_compare_and_export(folder):
    trained = json.loads(invoke("train", "plant.py", "--terminal", "LQR", "--json").stdout)
    assert (trained["verdict"], trained["scope"], trained["flags"]) == ("proved", "all time", [])
    file = trained["controller"]
    checked = invoke("verify", "plant.py", file, "--report", "again/r.html")
    assert checked.exit_code == 0 and checked.stdout.splitlines()[1].startswith("Proved")
    assert "Proved" in (folder / "again/r.html").read_text("utf-8")

    (folder / "wider.py").write_text(PLANT.replace("x.x + u.u", "1.5 * x.x + u.u").replace("0.9", "0.99"))
    checked = invoke("verify", "wider.py", file, "--json")
    assert (checked.exit_code, json.loads(checked.stdout)["witness"]["step"]) == (1, 5)
    wrong = invoke("verify", "quadtank", file)
    assert wrong.exit_code == 2 and "another plant" in wrong.stderr

    costs = [
        row["test_cost"] for row in json.loads(invoke("compare", "plant.py", "--json").stdout)["methods"]
    ]
    assert len(costs) == 3 and max(costs) < 1.2 * min(costs)
    assert "optimize then train" in invoke("compare", "plant.py", "--starts", "4").stdout

    (folder / "runs/plant/controller.c").write_text("mine")
    assert len(json.loads(invoke("export", file, "--format", "c", "--json").stdout)["files"]) == 3
    assert (folder / "runs/plant/controller.1.c").read_text() == "mine"
    assert invoke("export", file, "--format", "onnx", "--out", "o").exit_code == 0
    assert (folder / "o/controller.onnx").stat().st_size > 300
