"""The format of proxy.json."""

import base64
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import ConfigDict, Field

from ...errors import ModelError
from ...io.versioned_json import JsonFormat, VersionedFile
from ...solvers.arrays import Floats
from ..case import FURTHER_BRANCH_COLUMNS
from ..network import PowerNetwork
from .division import division_of_version_1
from .guess import UNIT, Guess
from .problem import ProxyProblem

#: The columns of a case's tables on which the optimum depends.
_COLUMNS = {
    "buses": ["Gs", "Bs", "Vmin", "Vmax"],
    "generators": ["bus", "Pmin", "Pmax", "Qmin", "Qmax"],
    "branches": ["from_bus", "to_bus", "r", "x", "b", "rateA", "tap", "shift", "angmin", "angmax"],
}


class _ProxyFile(VersionedFile):
    model_config = ConfigDict(extra="forbid", strict=True)

    format: Literal["graphopt-proxy"]
    #: The versions differ only in their arrays, which take the case to convert.
    format_version: Literal[1, 2]
    case: str
    fingerprints: dict[str, str]
    width: int = Field(gt=0, lt=2**20)
    #: Little-endian, in base 64. The case and the width give their shapes.
    arrays: dict[str, str]
    checksum: str = ""

    def digest(self) -> str:
        return _digest(self.model_dump(exclude={"checksum"}))

    def is_intact(self) -> bool:
        return self.checksum == self.digest()


# The arrays are strings, so even a large file has few values.
_FORMAT = JsonFormat(
    "proxy",
    2,
    _ProxyFile,
    older={1: _ProxyFile},
    most_bytes=512 * 2**20,
    most_values=1000,
    made_by="graphopt proxy train",
)


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _fingerprints(network: PowerNetwork) -> dict[str, str]:
    """Of all that the optimum depends on, but for the loads."""
    case, units = network.case, network.generators.index - 1
    parts = {
        name: (getattr(network, name)[columns].reset_index().to_numpy(float) + 0.0).tolist()
        for name, columns in _COLUMNS.items()
    }
    parts["costs"] = [[costs[unit] for unit in units] for costs in (case.costs, case.reactive_costs) if costs]
    parts["references"] = list(network.buses["Va"][network.is_reference].items())
    parts["baseMVA"] = case.base_mva
    # A case that has none of these has no fingerprint for them.
    rare = {
        "DC lines": network.dc_lines.drop(columns=["Pf", "Pt", "Qf", "Qt", "Vf", "Vt"]),
        "capability curves": case.capability_curves,
        "further branch data": network.branches.filter(FURTHER_BRANCH_COLUMNS),
    }
    parts |= {name: table.reset_index().to_numpy().tolist() for name, table in rare.items() if table.size}
    if case.dc_line_costs:
        parts["costs of DC lines"] = case.dc_line_costs
    return {name: _digest(part) for name, part in parts.items()}


def encode(network: PowerNetwork, guess: Guess) -> bytes:
    arrays = {name: tensor.cpu().numpy() for name, tensor in guess.state_dict().items()}
    file = _ProxyFile(
        format="graphopt-proxy",
        format_version=2,
        case=network.case.name,
        fingerprints=_fingerprints(network),
        width=guess.first.out_features,
        arrays={
            name: base64.b64encode(array.astype(f"<f{array.itemsize}").tobytes()).decode()
            for name, array in arrays.items()
        },
    )
    file.checksum = file.digest()
    return file.model_dump_json(indent=1).encode()


def read(path: Path, problem: ProxyProblem) -> Guess:
    file, network = _FORMAT.read(path), problem.network
    own = _fingerprints(network)
    if different := [key for key in own | file.fingerprints if file.fingerprints.get(key) != own.get(key)]:
        raise ModelError(
            f"{path} was trained for {file.case}, whose {', '.join(different)} are not those of "
            f"this {network.case.name}. Only the loads may differ"
        )

    def array(name: str, shape: tuple[int, ...], itemsize: int = 8) -> Floats:
        try:
            values = np.frombuffer(base64.b64decode(file.arrays[name], validate=True), f"<f{itemsize}")
            values = values.reshape(shape)
        except KeyError, ValueError:
            raise ModelError(f"{path} has no {name} of the shape {shape}") from None
        if not np.isfinite(values).all():
            raise ModelError(f"{path} has a {name} that is not finite")
        return values

    size = sum(problem.sizes)
    known = (
        _from_version_1(problem, file.width, array)
        if file.format_version == 1
        else {"scale": array("scale", (size,))}
    )
    if not (n_given := int((known["scale"] > 0).sum())):
        raise ModelError(f"{path} has no scale that is positive")
    with torch.device("meta"):
        guess = Guess(2 * len(network.buses), file.width, size, n_given)
    tensors = {
        name: torch.tensor(
            known[name] if name in known else array(name, tuple(empty.shape), empty.itemsize),
            dtype=empty.dtype,
        )
        for name, empty in guess.state_dict().items()
    }
    guess.load_state_dict(tensors, assign=True)
    return guess


def _from_version_1(problem: ProxyProblem, width: int, array: Callable[..., Floats]) -> dict[str, Floats]:
    """Return the arrays that differ. One layer gave all of y, from the loads and the hidden units."""
    n_loads, size = 2 * problem.sizes[0], sum(problem.sizes)
    is_completed, scale = division_of_version_1(problem, array("start", (size,)))
    given = scale > 0
    factors = array("units", (size,))[given] / (UNIT * scale[given])
    weights = factors[:, None] * array("head.weight", (size, n_loads + width), 4)[given]
    linear, head = np.hsplit(weights, [n_loads])
    return {
        "is_completed": is_completed.astype(float),
        "scale": scale,
        "linear.weight": linear,
        "head.weight": np.vstack([head, np.zeros_like(head)]),
        "head.bias": np.append(factors * array("head.bias", (size,), 4)[given], np.zeros(len(head))),
    }
