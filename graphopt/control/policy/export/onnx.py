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
from ..forward import FeedForward
from ..signals import Signals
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
    controller_signals, inputs, observer = controller.ports, controller.inputs, controller.observer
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

    def sums_of(network: FeedForward, signal: str) -> str:
        *hidden, last = network.layers
        first = signal
        for layer, activation in zip(hidden, network.activations, strict=True):
            signal = activation.onnx(apply, apply("Gemm", signal, *layer, transB=1))
        sums = apply("Gemm", signal, *last, transB=1)
        return sums if network.bypass is None else apply("Gemm", first, network.bypass, sums, transB=1)

    def scaled(signal: str, signals: Signals) -> str:
        return apply("Div", apply("Sub", signal, signals.center), signals.scale)

    arguments = {"x": controller_signals.states} | controller_signals.extras
    observed = apply("Concat", *arguments, axis=1) if controller_signals.extras else "x"
    known = scaled(observed, controller_signals.observed)
    if observer is not None:
        flag, kept = (
            apply("Slice", "memory", [start], [end], [1])
            for start, end in ((0, 1), (1, 1 + len(observer.names)))
        )
        is_first = apply("Equal", flag, 0.0)
        memory = apply("Where", is_first, sums_of(FeedForward([observer.first], []), known), kept)
        known = apply("Concat", known, memory, axis=1)
    sums = sums_of(controller.network, known)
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

    given, results = {name: signals.names for name, signals in arguments.items()}, {"u": inputs.names}
    if observer is not None:
        sums = sums_of(
            observer.update, apply("Concat", known, scaled("u", controller_signals.applied), axis=1)
        )
        following = apply("Min", apply("Max", sums, -observer.limits), observer.limits)
        following = apply("Concat", apply("Where", is_first, 1.0, flag), following, axis=1)
        # Anything but a finite number times zero is NaN. The memory then stays as it was.
        zeros = apply("Mul", apply("Concat", known, sums, axis=1), 0.0)
        apply(
            "Where", apply("IsNaN", apply("ReduceSum", zeros, [1])), "memory", following, output="next_memory"
        )
        given["memory"] = results["next_memory"] = ("has started", *observer.names)

    def tensors(names_of: dict[str, tuple[str, ...]]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["batch", len(names)])
            for name, names in names_of.items()
        ]

    model = helper.make_model(
        helper.make_graph(nodes, "controller", tensors(given), tensors(results), constants),
        producer_name="graphopt",
        doc_string=assurance(controller),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    metadata = (
        given
        | results
        | {
            "dt": controller.dt and float(controller.dt),
            "verdict": status_of(controller),
            "statement": assurance(controller),
            "problem": controller.verdict and controller.verdict.problem.model_dump(),
        }
    )
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return bytes(model.SerializeToString())


def export_onnx(
    controller: Controller, path: str | os.PathLike[str], *, allow_violated: bool = False
) -> Path:
    """Write a model from `x`, and any `previous`, `reference` and `disturbance`, to `u`, all in float64.

    With an observer it also maps `memory`, which is all zeros at the first step of a run, to `next_memory`.
    Its metadata states the sampling time and the verdict. A violated controller needs `allow_violated`.
    """
    write_atomically(Path(path), onnx_model(controller, allow_violated))
    return Path(path)
