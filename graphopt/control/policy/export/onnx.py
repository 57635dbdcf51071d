"""A controller as an ONNX model."""

import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ....errors import ModelError
from ....io.atomic import write_atomically
from ..activations import RAMP, TANH
from ..controller import Controller
from ..forward import FeedForward
from ..observer import Observer
from ..signals import ControllerSignals, Signals
from .assurance import assurance, check_exportable, status_of

# Old enough for most runtimes to read, and with every operator that a controller needs.
_OPSET = 17
_IR_VERSION = 8  # the version of the file format that came with that operator set


class _Graph:
    """Collects a controller's nodes. Each method adds some, and returns the name of their result."""

    def __init__(self, onnx: ModuleType) -> None:
        self._onnx = onnx
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def node(self, operation: str, *operands: Any, output: str = "", **attributes: Any) -> str:
        """Add one operation. Each operand is the name of a tensor, or else a constant."""
        names = [operand if isinstance(operand, str) else self._constant(operand) for operand in operands]
        output = output or f"value{len(self.nodes)}"
        self.nodes.append(self._onnx.helper.make_node(operation, names, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(self._onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def scaled(self, values: str, signals: Signals) -> str:
        return self.node("Div", self.node("Sub", values, signals.center), signals.scale)

    def sums(self, network: FeedForward, known: str) -> str:
        """Add a network, up to the sums of its last layer."""
        *hidden, last = network.layers
        signal = known
        for layer, activation in zip(hidden, network.activations, strict=True):
            signal = activation.onnx(self.node, self.node("Gemm", signal, *layer, transB=1))
        sums = self.node("Gemm", signal, *last, transB=1)
        return sums if network.bypass is None else self.node("Gemm", known, network.bypass, sums, transB=1)

    def inputs(self, ports: ControllerSignals, sums: str) -> str:
        """Turn the last sums into the output `u`, within the rate limits and the bounds."""
        node, inputs = self.node, ports.inputs
        signal = TANH.onnx(node, sums)
        has_both_bounds = inputs.shaped_below & inputs.shaped_above
        if not has_both_bounds.all():
            sides = 1.0 * inputs.shaped_below - inputs.shaped_above
            ramp = node("Mul", RAMP.onnx(node, sums), sides)
            signal = node("Where", has_both_bounds, signal, node("Where", sides != 0, ramp, sums))
        u = node("Add", node("Mul", signal, inputs.scale), inputs.center)
        if (is_limited := np.isfinite(ports.rate_limits)).any():
            wanted = node("Sub", u, "previous")
            move = node("Div", wanted, np.where(is_limited, ports.rate_limits, 1.0))
            share = node("Pow", node("Add", node("Pow", move, 8.0), 1.0), -0.125)
            u = node("Where", is_limited, node("Add", "previous", node("Mul", wanted, share)), u)
        return node("Min", node("Max", u, inputs.lower), inputs.upper, output="u")

    def step_with_memory(self, controller: Controller, observer: Observer, observed: str) -> str:
        """Add both outputs, `u` and `next_memory`, from the scaled observation and the input `memory`."""
        node, ports = self.node, controller.ports
        has_started = node("Slice", "memory", [0], [1], [1])
        kept = node("Slice", "memory", [1], [1 + len(observer.names)], [1])
        is_first = node("Equal", has_started, 0.0)
        memory = node("Where", is_first, self.sums(FeedForward([observer.first], []), observed), kept)
        known = node("Concat", observed, memory, axis=1)
        u = self.inputs(ports, self.sums(controller.network, known))

        sums = self.sums(observer.update, node("Concat", known, self.scaled(u, ports.applied), axis=1))
        following = node("Min", node("Max", sums, -observer.limits), observer.limits)
        following = node("Concat", node("Where", is_first, 1.0, has_started), following, axis=1)
        # Anything but a finite number times zero is NaN. The memory then stays as it was.
        zeros = node("Mul", node("Concat", known, sums, axis=1), 0.0)
        has_failed = node("IsNaN", node("ReduceSum", zeros, [1]))
        return node("Where", has_failed, "memory", following, output="next_memory")


def onnx_model(controller: Controller, allow_violated: bool) -> bytes:
    """Return the content of the file that `export_onnx` writes."""
    check_exportable(controller, allow_violated)
    try:
        import onnx
    except ImportError:
        raise ModelError(
            'Export to ONNX needs the onnx package. In the graphopt folder, run: pip install ".[onnx]"'
        ) from None
    ports, observer, graph = controller.ports, controller.observer, _Graph(onnx)
    # The model's inputs and outputs, each with the names of its columns.
    given = {name: signals.names for name, signals in ({"x": ports.states} | ports.extras).items()}
    results = {"u": ports.inputs.names}
    observed = graph.scaled(graph.node("Concat", *given, axis=1) if ports.extras else "x", ports.observed)
    if observer is None:
        graph.inputs(ports, graph.sums(controller.network, observed))
    else:
        graph.step_with_memory(controller, observer, observed)
        given["memory"] = results["next_memory"] = ("has started", *observer.names)

    def tensors(names_of: dict[str, tuple[str, ...]]) -> list[Any]:
        return [
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.DOUBLE, ["batch", len(names)])
            for name, names in names_of.items()
        ]

    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "controller", tensors(given), tensors(results), graph.constants),
        producer_name="graphopt",
        doc_string=assurance(controller),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    metadata = {
        **given,
        **results,
        "dt": None if controller.dt is None else float(controller.dt),
        "verdict": status_of(controller),
        "statement": assurance(controller),
        "problem": None if controller.verdict is None else controller.verdict.problem.model_dump(),
    }
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return bytes(model.SerializeToString())


def export_onnx(
    controller: Controller, path: str | os.PathLike[str], *, allow_violated: bool = False
) -> Path:
    """Write a controller as an ONNX model, in float64.

    It maps `x`, and any `previous`, `reference` and `disturbance`, to `u`. With an observer it also maps
    `memory`, which is all zeros at the first step of a run, to `next_memory`. Its metadata states the
    sampling time and the verdict.

    Args:
        path: The file, which is replaced atomically.
        allow_violated: Whether to export a controller that is known to break a limit.

    Returns:
        That path.

    Raises:
        ModelError: For a violated controller, or if the onnx package is missing.
        OSError: If the file cannot be written.
    """
    write_atomically(Path(path), onnx_model(controller, allow_violated))
    return Path(path)
