"""Networks from ONNX files and PyTorch modules, against onnxruntime and PyTorch."""

import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from typer.testing import CliRunner

from graphopt import ModelError
from graphopt.cli import app
from graphopt.control import Controller, ControlProblem, export_onnx, simulate, verify

PLANT = """
from graphopt.control import ControlProblem

problem = ControlProblem(
    {"a": (-3, 3), "b": (-3, 3)}, {"u": (-1, 1)}, lambda x, u: {"a": x.b, "b": u.u}, lambda x, u: x.a**2,
    initial={"a": (-1, 1), "b": (-0.2, 0.2)}, dt=0.2, horizon=10, terminal="none",
)
"""


def plant(n_states=2, n_inputs=1, bounds=None, **changes):
    names = [f"x{index}" for index in range(n_states)]
    return ControlProblem(
        dict.fromkeys(names, (-3, 3)),
        {f"u{index}": bounds for index in range(n_inputs)},
        lambda x, u, *p: {name: u[0] - x[name] for name in names},
        lambda x, u, *p: x[0] ** 2,
        **{"dt": 0.1, "horizon": 5, "terminal": "none"} | changes,
    )


def saved(folder, steps, shape=(1, 2)):
    """A file with a chain of (operator, further inputs, attributes)."""
    nodes, tensors, last = [], [], "x"
    for number, (operator, constants, attributes) in enumerate(steps):
        names = [f"c{number}_{index}" for index in range(len(constants))]
        tensors += map(numpy_helper.from_array, map(np.asarray, constants), names, strict=True)
        nodes.append(helper.make_node(operator, [last, *names], [last := f"y{number}"], **attributes))
    ends = [
        [helper.make_tensor_value_info(*end)]
        for end in (("x", TensorProto.FLOAT, shape), (last, TensorProto.FLOAT, None))
    ]
    graph = helper.make_graph(nodes, "network", *ends, tensors)
    path = folder / "network.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def single(*values):
    return [np.asarray(value, np.float32) for value in values]


def linear(folder, gains):
    return saved(folder, [("MatMul", single(np.transpose([gains])), {})], (1, len(gains)))


@pytest.mark.parametrize("seed", range(8))
def test_any_spelling_of_dense_layers_agrees_with_onnxruntime(tmp_path, seed):
    onnxruntime = pytest.importorskip("onnxruntime")
    generator = np.random.default_rng(seed)
    widths = generator.integers(1, 7, 5).tolist()
    steps = [("Sub", single(generator.normal(size=widths[0])), {})]
    for n, m in pairwise(widths):
        weights, biases, scales = single(generator.normal(size=(m, n)), *generator.uniform(0.2, 1, (2, m)))
        spellings = [
            [("Gemm", [weights, biases], {"transB": 1, "alpha": 0.5})],
            [("MatMul", [weights.T], {}), ("Add", [biases], {}), ("Div", [scales], {})],
            [("MatMul", [weights.T], {}), ("BatchNormalization", [scales, biases, -biases, scales], {})],
            [
                ("Reshape", [[1, 1, 1, n]], {}),
                ("Conv", [weights[:, None, None], biases], {}),
                ("Flatten", [], {}),
            ],
        ]
        activations = [(name, [], {}) for name in ("Relu", "Sigmoid", "Tanh", "Identity")]
        activations.append(("Clip", single(-0.5, 2), {}))
        steps += [*spellings[generator.integers(4)], activations[generator.integers(5)]]
    path = saved(tmp_path, steps, ("batch", widths[0]))
    controller = Controller.from_onnx(path, plant(widths[0], widths[-1]))
    x = generator.normal(size=(20, widths[0])).astype(np.float32)
    session = onnxruntime.InferenceSession(path)
    assert controller(x) == pytest.approx(
        np.vstack([session.run(None, {"x": row[None]})[0] for row in x]), abs=2e-5
    )
    controller.save(tmp_path / "controller.json")
    assert (Controller.load(tmp_path / "controller.json")(x) == controller(x)).all()
    export_onnx(controller, tmp_path / "again.onnx")
    again = onnxruntime.InferenceSession(tmp_path / "again.onnx")
    assert again.run(None, {again.get_inputs()[0].name: x.astype(float)})[0] == pytest.approx(controller(x))


def test_the_output_is_clipped_in_runs_and_in_proofs(tmp_path):
    # Without the clip, u = 5 x would leave the bounds at once.
    problem = plant(1, bounds=(-1, 2))
    controller = Controller.from_onnx(linear(tmp_path, [5]), problem)
    assert controller([[-3.0], [0.1], [3.0]]).ravel() == pytest.approx([-1, 0.5, 2]) and controller.dt == 0.1
    assert verify(replace(problem, initial={"x0": (-2, 2)}), controller).status == "proved"
    # With the bounds as a constraint, a proof shows whether the network itself keeps them.
    free = plant(1, constraints=lambda x, u: [u.u0 <= 2], initial={"x0": (0, 0.2)})
    assert verify(free, Controller.from_onnx(linear(tmp_path, [5]), free)).status == "violated"


def test_it_reads_measurements_and_references_and_need_not_read_the_previous_inputs(tmp_path):
    problem = plant(
        measurements=lambda x, p: {"gap": x.x0 - x.x1}, references={"r": (0, 1)}, move_penalty={"u0": 1}
    )
    blind, aware = (Controller.from_onnx(linear(tmp_path, gains), problem) for gains in ([2, 3], [2, 7, 3]))
    arguments = {"previous": [0.5], "reference": [0.25]}
    assert blind([1.0], **arguments) == 2.75 and aware([1.0], **arguments) == 6.25
    assert simulate(problem, blind, [[2, 0.5, 0, 0.25]]).inputs[0, 0] == 3.75


@pytest.mark.parametrize(
    ("steps", "changes", "message"),
    [
        ([("Softplus", [], {})], {}, "uses the operator 'Softplus'"),
        ([("Mul", single(np.nan), {})], {}, "not finite"),
        ([("MatMul", single(np.ones((2, 3000))), {})], {}, "layer of 3,000 units"),
        ([("MatMul", single(np.ones((3, 1))), {})], {}, "not a dense layer"),
        ([("Relu", [], {})], {}, "2 outputs, and the problem has the inputs u0"),
        (
            [("Relu", [], {})],
            {"n_states": 3},
            "2 inputs, and a controller for this problem sees 3: x0, x1, x2",
        ),
        ([("Relu", [], {})], {"bounds": (0, 1), "rate_limits": {"u0": 1}}, "smooth limiter"),
    ],
)
def test_anything_else_is_refused_by_name(tmp_path, steps, changes, message):
    with pytest.raises(ModelError, match=message):
        Controller.from_onnx(saved(tmp_path, steps), plant(**changes))


def test_the_largest_network_can_be_saved_and_loaded(tmp_path):
    steps = [("MatMul", single(np.ones(shape)), {}) for shape in ((2, 700), (700, 700), (700, 1))]
    path = saved(tmp_path, [part for step in steps for part in (step, ("Relu", [], {}))])
    Controller.from_onnx(path, plant()).save(tmp_path / "controller.json")
    assert Controller.load(tmp_path / "controller.json")([1.0, 0.0]) == 700**2


def test_files_that_are_cut_short_oversized_or_in_parts_are_refused(tmp_path):
    path = linear(tmp_path, [1, 2])
    whole = path.read_bytes()
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0)
    for content, message in (
        (path.read_bytes(), "external data"),
        (whole[:40], "cut short"),
        (bytes(2**24), "large"),
    ):
        path.write_bytes(content)
        with pytest.raises(ModelError, match=message):
            Controller.from_onnx(path, plant())


def test_a_torch_module_is_read_in_evaluation_mode():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)

    class Actor(nn.Module):
        def __init__(self, activation):
            super().__init__()
            self.body = nn.Sequential(
                nn.Linear(3, 8),
                nn.BatchNorm1d(8),
                nn.ReLU(inplace=True),
                nn.Dropout(),
                nn.Linear(8, 5),
                activation,
            )
            self.head = nn.Linear(5, 2)

        def forward(self, x):
            return (
                (2 * torch.tanh(self.head(self.body((x - 1) / 3)))).clamp(-0.2, 1).minimum(torch.tensor(0.5))
            )

    module, x = Actor(nn.Sigmoid()), torch.randn(20, 3)
    module(x)
    controller = Controller.from_torch(module, plant(3, 2))
    assert module.training
    assert controller(x.numpy()) == pytest.approx(module.eval()(x).detach().numpy(), abs=1e-6)
    with pytest.raises(ModelError, match="uses the operator 'gelu'"):
        Controller.from_torch(Actor(nn.GELU()), plant(3, 2))
    with pytest.raises(ModelError, match=r"fails on a tensor of the shape \(1, 2\)"):
        Controller.from_torch(module, plant(2, 2))


def test_the_command_line_takes_an_onnx_network(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
        return result.exit_code, json.loads(result.stdout)

    problem, network = tmp_path / "cart.py", linear(tmp_path, [-1, -2])
    problem.write_text(PLANT)
    original = network.read_bytes()
    code, said = run("verify", problem, network, "--between-samples", "--report", tmp_path / "report.html")
    assert (code, said["status"], said["between_samples"]) == (0, "proved", True) and (
        tmp_path / "report.html"
    ).exists()
    assert "needs a controller.json" in run("verify", problem, network, "--record")[1]["error"]
    assert "needs --problem" in run("export", network)[1]["error"]
    export = "export", network, "--problem", problem
    assert "would replace" in run(*export, "--format", "onnx", "--name", "network")[1]["error"]
    assert (
        run(*export)[0] == run(*export, "--format", "json")[0] == 0 and (tmp_path / "controller.c").exists()
    )
    assert Controller.load(tmp_path / "controller.json")([0.25, 0.125]) == -0.5
    assert network.read_bytes() == original
