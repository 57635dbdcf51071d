"""The format of proxy.json."""

import base64
import hashlib
import json
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import ConfigDict, Field

from ...errors import ModelError
from ...io.versioned_json import JsonFormat, VersionedFile
from ..case import FURTHER_BRANCH_COLUMNS
from ..network import PowerNetwork
from .guess import Guess

#: The columns of a case's tables on which the optimum depends.
_COLUMNS = {
    "buses": ["Gs", "Bs", "Vmin", "Vmax"],
    "generators": ["bus", "Pmin", "Pmax", "Qmin", "Qmax"],
    "branches": ["from_bus", "to_bus", "r", "x", "b", "rateA", "tap", "shift", "angmin", "angmax"],
}


class _ProxyFile(VersionedFile):
    model_config = ConfigDict(extra="forbid", strict=True)

    format: Literal["graphopt-proxy"]
    format_version: Literal[1]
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
    "proxy", 1, _ProxyFile, most_bytes=512 * 2**20, most_values=1000, made_by="graphopt proxy train"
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
        format_version=1,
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


def read(path: Path, network: PowerNetwork) -> Guess:
    file = _FORMAT.read(path)
    own = _fingerprints(network)
    if different := [key for key in own | file.fingerprints if file.fingerprints.get(key) != own.get(key)]:
        raise ModelError(
            f"{path} was trained for {file.case}, whose {', '.join(different)} are not those of "
            f"this {network.case.name}. Only the loads may differ"
        )
    with torch.device("meta"):
        guess = Guess(n := 2 * len(network.buses), file.width, n + 2 * len(network.sources))
    tensors = {}
    for name, empty in guess.state_dict().items():
        try:
            array = np.frombuffer(base64.b64decode(file.arrays[name], validate=True), f"<f{empty.itemsize}")
            tensors[name] = torch.tensor(array.reshape(empty.shape))
        except KeyError, ValueError:
            raise ModelError(f"{path} has no {name} of the shape {tuple(empty.shape)}") from None
        if not np.isfinite(array).all():
            raise ModelError(f"{path} has a {name} that is not finite")
    guess.load_state_dict(tensors, assign=True)
    return guess
