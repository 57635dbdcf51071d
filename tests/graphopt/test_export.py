import ctypes
import json
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import onnx
import plants
import pytest

from graphopt import ModelError
from graphopt.control import Controller, ControlProblem, Network, export_c, export_onnx, train, write_report

ODD = ['a"*/ #include <x>??/\n', "</p><script>é $x^$\\"]
INPUTS = {"both": (-0.1, 0.7), "above": (2, None), "below": (None, -3), "free": None, "equal": (1.5, 1.5)}
GCC = ["gcc", "-std=c99", "-O2", "-Wall", "-Wextra", "-Wshadow", "-pedantic", "-Werror"]


def full_problem():
    return ControlProblem(
        dict.fromkeys(ODD, (-1e5, 3e5)),
        INPUTS,
        lambda x, u, p: {name: 1e4 * (sum(u) + sum(p)) - x[name] for name in ODD},
        lambda x, u, p: x[0] ** 2 + sum(value**2 for value in u),
        references={"r": (0, 1)},
        disturbances={"d": (2, 3), "e": (-1, 0)},
        rate_limits={"both": 0.05, "free": 0.5},
        dt=0.1,
        horizon=3,
    )


@pytest.fixture(params=[(plants.oscillator, 10), (full_problem, (4, 3)), (full_problem, ())])
def case(request):
    build, hidden = request.param
    problem = build()
    network = Network.for_problem(problem, hidden)
    controller = network.controller(3 * network.initial_weights())
    if hidden == (4, 3):
        bypass = np.random.default_rng(0).normal(size=(len(INPUTS), len(controller.ports.observed)))
        controller = replace(controller, activation=("ramp", "tanh"), bypass=bypass)
    x, extras = controller.ports.split(problem.sample(64))
    return controller, {"x": x} | extras


def test_c_passes_its_vectors_and_agrees_with_python(case, tmp_path):
    controller, arguments = case
    _, source, test = export_c(controller, tmp_path / "new", "plant")
    subprocess.run([*GCC, source, test, "-lm", "-o", tmp_path / "check"], check=True)
    assert subprocess.run(tmp_path / "check", capture_output=True).stdout.startswith(b"0 wrong")
    subprocess.run([*GCC, "-shared", "-fPIC", source, "-lm", "-o", tmp_path / "plant.so"], check=True)
    library, inputs = ctypes.CDLL(tmp_path / "plant.so"), controller.inputs

    def step(*rows):
        arrays = [*map(np.array, rows), np.empty(len(inputs))]
        return library.plant_step(*(ctypes.c_void_p(array.ctypes.data) for array in arrays)), arrays[-1]

    for *rows, expected in zip(*arguments.values(), controller(**arguments), strict=True):
        assert step(*rows) == (0, pytest.approx(expected, rel=1e-11, abs=1e-12))
        held = rows[1] if "previous" in arguments else inputs.center
        assert (np.abs(step(*rows)[1] - held) <= controller.ports.rate_limits + 1e-15).all()
    for bad in np.nan, np.inf:
        assert step([0, bad], *rows[1:]) == (1, pytest.approx(held))
    fault, u = step(*(np.full(len(row), np.nan) for row in rows))
    assert fault == 1 and ((inputs.lower <= u) & (u <= inputs.upper)).all()


def test_c_keeps_names_as_text_and_needs_only_the_maths_library(tmp_path):
    network = Network.for_problem(full_problem())
    _, source, _ = export_c(network.controller(network.initial_weights()), tmp_path)
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "controller.h"\n'
        "int main(void) { const char *n[] = CONTROLLER_STATE_NAMES;\n"
        'printf("%s|%s", n[0], n[1]); return 0; }\n'
    )
    subprocess.run([*GCC, "main.c"], cwd=tmp_path, check=True)
    assert subprocess.run(tmp_path / "a.out", capture_output=True).stdout.decode() == "|".join(ODD)
    subprocess.run([*GCC, "-fno-stack-protector", "-c", source], cwd=tmp_path, check=True)
    needed = subprocess.run(["nm", "-uj", "controller.o"], cwd=tmp_path, capture_output=True).stdout.split()
    assert b"exp" in needed and set(needed) <= {b"exp", b"sqrt"}
    assert subprocess.run([*GCC, "-ffast-math", "-c", source], cwd=tmp_path, capture_output=True).returncode
    with pytest.raises(ModelError, match="must be a letter"):
        export_c(network.controller(network.initial_weights()), tmp_path, "a; b")


def test_onnx_agrees_with_python(case, tmp_path):
    controller, arguments = case
    path = export_onnx(controller, tmp_path / "c.onnx")
    onnx.checker.check_model(path, full_check=True)
    onnxruntime = pytest.importorskip("onnxruntime", reason="it has no build for Python 3.15")
    session = onnxruntime.InferenceSession(path)
    np.testing.assert_allclose(session.run(["u"], arguments)[0], controller(**arguments), 1e-11, 1e-12)
    assert json.loads(session.get_modelmeta().custom_metadata_map["x"]) == list(controller.states.names)


def test_a_saved_controller_keeps_all_its_ports(case, tmp_path):
    controller, arguments = case
    controller.save(tmp_path / "c.json")
    content = json.loads((tmp_path / "c.json").read_text(), parse_float=lambda text: float(text) + 0.0)
    (tmp_path / "c.json").write_text(json.dumps(content, sort_keys=True).replace(".0,", ","))
    np.testing.assert_array_equal(Controller.load(tmp_path / "c.json")(**arguments), controller(**arguments))


def test_the_report_is_self_contained_and_keeps_names_as_text(tmp_path):
    class Page(HTMLParser):
        tags, text = (), ""

        def handle_starttag(self, tag, attributes):
            self.tags += ((tag, dict(attributes)),)

        def handle_data(self, data):
            self.text += data

    problem, page = full_problem(), Page()
    network = Network.for_problem(problem)
    write_report(tmp_path / "r.html", problem, network.controller(network.initial_weights()), title="<b>x")
    page.feed((tmp_path / "r.html").read_text("utf-8"))
    assert not {"script", "link", "b"} & {tag for tag, _ in page.tags}
    assert [attributes["src"][:27] for tag, attributes in page.tags if tag == "img"] == [
        "data:image/png;base64,iVBOR"
    ] * 5
    assert ODD[1] in page.text and page.text.index("Drifts") < page.text.index("Trajectories")


def test_a_report_covers_a_derived_terminal_set(tmp_path):
    problem = plants.oscillator(terminal="lqr")
    result = train(problem, 3, verify=False)
    assert result.problem.limits.n_terminal == 1
    write_report(tmp_path / "r.html", problem, result.controller, result.verdict)
    assert "Margins" in (tmp_path / "r.html").read_text("utf-8")
