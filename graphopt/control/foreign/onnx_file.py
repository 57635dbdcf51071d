"""Reads a dense network from an ONNX file, as data alone."""

import inspect
import math
import os
import reprlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from ...errors import ModelError
from ...io.atomic import read_limited
from . import dense
from .dense import DenseNetwork, Flow, Refused, Value
from .onnx_operators import OPERATORS, REAL_TYPES

_MOST_BYTES = 8 * 2**20  # twice what the most weights take in double precision
_MOST_NODES = 2000  # and as many stored tensors
# A small file can ask for a lot of arithmetic, so the numbers in all its nodes' results are limited too.
_MOST_NUMBERS = 50_000_000
_OLDEST_OPERATOR_SET = 6  # earlier ones gave some of the operators other meanings
_STANDARD_DOMAINS = "", "ai.onnx"
# What NumPy and ONNX raise when a file's shapes, types or indices make no sense.
_MALFORMED = ValueError, TypeError, LookupError, ArithmeticError, AttributeError

_names = reprlib.Repr(maxstring=80)


def read_onnx(path: str | os.PathLike[str], widths: Collection[int]) -> DenseNetwork:
    """The network in a file. The numbers of inputs that would suit, `widths`, tell them from a batch."""
    try:
        # Unlike `onnx.load`, this opens no file that the model names.
        model = onnx.ModelProto.FromString(read_limited(path, _MOST_BYTES))
    except DecodeError, UnicodeDecodeError:
        raise ModelError(f"{path} is not an ONNX file, or is cut short") from None
    try:
        _check_model(model)
        with np.errstate(all="ignore"):
            return _run(model.graph, widths).network()
    except Refused as error:
        raise ModelError(f"{path} cannot be read as a controller: it {error}") from None
    except _MALFORMED as error:
        raise ModelError(f"{path} is not a valid ONNX model: {error}") from None


def _operator_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def _check_model(model: onnx.ModelProto) -> None:
    graph = model.graph
    if max(map(len, (graph.node, graph.initializer, graph.input, model.opset_import))) > _MOST_NODES:
        raise Refused(f"has more than the limit of {_MOST_NODES:,} nodes or tensors")
    if unknown := sorted({_operator_name(node) for node in graph.node} - OPERATORS.keys()):
        raise Refused(
            f"uses the operator {', '.join(map(_names.repr, unknown[:10]))}. "
            "graphopt reads dense layers with Relu, Sigmoid or Tanh"
        )
    if model.functions:
        raise Refused(f"defines the function {_names.repr(model.functions[0].name)}")
    if len(graph.output) != 1:
        raise Refused(f"has {len(graph.output)} output tensors, and a controller has one")
    for entry in model.opset_import:
        if entry.domain in _STANDARD_DOMAINS and entry.version < _OLDEST_OPERATOR_SET:
            raise Refused(f"has operator set {entry.version}, and needs {_OLDEST_OPERATOR_SET} or later")


def _run(graph: onnx.GraphProto, widths: Collection[int]) -> Flow:
    """The graph's output. ONNX lists each node after those that it reads."""
    values: dict[str, Value] = {tensor.name: _array(tensor) for tensor in graph.initializer}
    # Older files list their weights among the inputs.
    inputs = [item for item in graph.input if item.name not in values]
    if not inputs:
        raise Refused("has no input")
    values |= zip((item.name for item in inputs), Flow.of_inputs(_shapes(inputs, widths)), strict=True)
    numbers = 0
    for node in graph.node:
        where = f"in the {node.op_type} node {_names.repr(node.name or ', '.join(node.output))}"
        try:
            result = values[node.output[0]] = _apply(node, values)
        except Refused as error:
            raise Refused(f"{error}, {where}") from None
        except _MALFORMED as error:
            raise ValueError(f"{where}: {error}") from None
        numbers += result.weights.size if isinstance(result, Flow) else result.size
        if numbers > _MOST_NUMBERS:
            raise Refused(f"takes more than the limit of {_MOST_NUMBERS:,} numbers to work out")
    output = _tensor(values, graph.output[0].name)
    if not isinstance(output, Flow):
        raise Refused("has an output that does not depend on its input")
    return output


def _apply(node: onnx.NodeProto, values: dict[str, Value]) -> Value:
    operator = OPERATORS[_operator_name(node)]
    attributes, known = {}, inspect.signature(operator).parameters
    for attribute in node.attribute:
        if attribute.name not in known:
            raise Refused(f"has the attribute {_names.repr(attribute.name)}")
        value = onnx.helper.get_attribute_value(attribute)
        attributes[attribute.name] = _array(value) if isinstance(value, onnx.TensorProto) else value
    # An input that is left out has an empty name.
    return operator(*(_tensor(values, name) if name else None for name in node.input), **attributes)


def _tensor(values: dict[str, Value], name: str) -> Value:
    if name not in values:
        raise Refused(f"reads {_names.repr(name)}, which is not a dense tensor or a node's first output")
    return values[name]


def _array(tensor: onnx.TensorProto) -> Any:
    if tensor.data_location == onnx.TensorProto.EXTERNAL or tensor.external_data:
        raise Refused(
            f"keeps the tensor {_names.repr(tensor.name)} as external data, which graphopt does not open. "
            "Export it as one file, in PyTorch with external_data=False"
        )
    dense.check_weights(math.prod(map(abs, tensor.dims[:64])))
    array = onnx.numpy_helper.to_array(tensor)
    if array.dtype.kind not in "fiub":
        raise Refused(f"has a tensor of {onnx.TensorProto.DataType.Name(tensor.data_type)}")
    # Signed, so that it can be negated.
    return array.astype(float if array.dtype.kind == "f" else int)


def _shapes(inputs: Sequence[onnx.ValueInfoProto], widths: Collection[int]) -> list[tuple[int, ...]]:
    """The shape of each input for a single observation."""
    shapes = []
    for item in inputs:
        kind = item.type.tensor_type
        if kind.elem_type not in REAL_TYPES:
            raise Refused(f"has an input of {onnx.TensorProto.DataType.Name(kind.elem_type)}")
        if not kind.shape.dim:
            raise Refused(f"states no shape for its input {_names.repr(item.name)}")
        # A size that is left open is that of the batch.
        shapes.append(tuple(max(axis.dim_value, 1) for axis in kind.shape.dim[:64]))
    if sum(map(math.prod, shapes)) in widths:
        return shapes
    # Some exporters keep the size of the batch that they were shown.
    return [(1, *shape[1:]) if math.prod(shape[1:]) > 1 or 1 in widths else shape for shape in shapes]
