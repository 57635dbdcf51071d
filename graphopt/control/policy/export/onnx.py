"""A controller as an ONNX model."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from ....errors import ModelError
from ....io.atomic import write_atomically
from ..activations import RAMP, TANH
from ..controller import Controller
from .assurance import assurance, check_exportable, status_of

_OPSET, _IR_VERSION = 17, 8


def onnx_model(controller: Controller, allow_violated: bool) -> bytes:
    check_exportable(controller, allow_violated)
    try:
        from onnx import TensorProto, helper, numpy_helper
    except ImportError:
        raise ModelError(
            'Export to ONNX needs the onnx package. In the graphopt folder, run: pip install ".[onnx]"'
        ) from None
    controller_signals, inputs = controller.ports, controller.inputs
    nodes: list[Any] = []
    constants: list[Any] = []

    def apply(operation: str, *operands: Any, output: str = "", **attributes: Any) -> str:
        """An operand is the name of a tensor, or else a constant."""
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                constants.append(numpy_helper.from_array(np.asarray(operand), f"constant{len(constants)}"))
            names.append(operand if isinstance(operand, str) else constants[-1].name)
        output = output or f"value{len(nodes)}"
        nodes.append(helper.make_node(operation, names, [output], **attributes))
        return output

    arguments = {"x": controller_signals.states} | controller_signals.extras
    signal = apply("Concat", *arguments, axis=1) if controller_signals.extras else "x"
    signal = apply(
        "Div", apply("Sub", signal, controller_signals.observed.center), controller_signals.observed.scale
    )
    *hidden, last = controller.layers
    scaled = signal
    for layer, activation in zip(hidden, controller.network.activations, strict=True):
        signal = activation.onnx(apply, apply("Gemm", signal, *layer, transB=1))
    sums = apply("Gemm", signal, *last, transB=1)
    if controller.bypass is not None:
        sums = apply("Gemm", scaled, controller.bypass, sums, transB=1)
    signal = TANH.onnx(apply, sums)
    if not (both := inputs.shaped_below & inputs.shaped_above).all():
        sides = 1.0 * inputs.shaped_below - inputs.shaped_above
        ramp = apply("Mul", RAMP.onnx(apply, sums), sides)
        signal = apply("Where", both, signal, apply("Where", sides != 0, ramp, sums))
    u = apply("Add", apply("Mul", signal, inputs.scale), inputs.center)
    if (limited := np.isfinite(controller_signals.rate_limits)).any():
        wanted = apply("Sub", u, "previous")
        move = apply("Div", wanted, np.where(limited, controller_signals.rate_limits, 1.0))
        share = apply("Pow", apply("Add", apply("Pow", move, 8.0), 1.0), -0.125)
        u = apply("Where", limited, apply("Add", "previous", apply("Mul", wanted, share)), u)
    apply("Min", apply("Max", u, inputs.lower), inputs.upper, output="u")

    tensors = arguments | {"u": inputs}
    *given, result = (
        helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["batch", len(signals)])
        for name, signals in tensors.items()
    )
    model = helper.make_model(
        helper.make_graph(nodes, "controller", given, [result], constants),
        producer_name="graphopt",
        doc_string=assurance(controller),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    metadata = {name: signals.names for name, signals in tensors.items()} | {
        "dt": controller.dt and float(controller.dt),
        "verdict": status_of(controller),
        "statement": assurance(controller),
        "problem": controller.verdict and controller.verdict.problem.model_dump(),
    }
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return bytes(model.SerializeToString())


def export_onnx(
    controller: Controller, path: str | os.PathLike[str], *, allow_violated: bool = False
) -> Path:
    """Write a model from `x`, and any `previous`, `reference` and `disturbance`, to `u`, all in float64.

    Its metadata states the sampling time and the verdict. A violated controller needs `allow_violated`.
    """
    write_atomically(Path(path), onnx_model(controller, allow_violated))
    return Path(path)
