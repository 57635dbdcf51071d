"""A controller as C99, with test vectors."""

import os
import re
import textwrap
from pathlib import Path
from typing import Literal

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ....errors import ModelError
from ....io.atomic import write_all
from ..activations import RAMP, TANH, Activation
from ..controller import Controller
from ..forward import FeedForward
from .assurance import assurance, check_exportable, status_of
from .precision import precision_named
from .vectors import vectors_for

_FILES = {"header": ".h", "source": ".c", "test": "_test.c"}
_COMMENT_WIDTH = 100


def c_files(
    controller: Controller, name: str, allow_violated: bool, precision: str = "double"
) -> dict[str, bytes]:
    """By file name."""
    check_exportable(controller, allow_violated)
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,23}", name):
        raise ModelError(
            f"The name must be a letter and up to 23 more letters, digits or underscores, not {name!r}"
        )
    ports, observer, arithmetic = controller.ports, controller.observer, precision_named(precision)
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"string": _string, "comment": _comment, "range": _range}
    environment.filters |= {key: getattr(arithmetic, key) for key in ("number", "numbers", "formula")}
    arguments = {"state" if observer is None else "measured": ports.states} | ports.extras
    parameters = [f"const {arithmetic.c_type} *{kind}" for kind in arguments]
    parameters += [
        f"{arithmetic.c_type} *{kind}" for kind in (("memory", "input") if observer else ("input",))
    ]
    context = {
        "name": name,
        "NAME": name.upper(),
        "signature": f"int {name}_step({', '.join(parameters)})",
        "precision": arithmetic,
        "real": arithmetic.c_type,
        "ports": ports,
        "input_bounds": arithmetic.inward(ports.inputs.lower, ports.inputs.upper),
        "network": controller.network,
        "observer": observer,
        "first": observer and FeedForward([observer.first], []),
        "n_memory": controller.policy.memory_size,
        "activations": _activations_used(controller),
        "arguments": arguments,
        "offsets": dict(zip(arguments, np.cumsum([0, *map(len, arguments.values())]), strict=False)),
        "vectors": vectors_for(controller, arithmetic),
        "inf": np.inf,
        "dt": controller.dt,
        "status": status_of(controller, precision),
        "assurance": assurance(controller, precision),
        "problem": controller.verdict and controller.verdict.problem,
    }
    return {
        name + ending: environment.get_template(f"{template}.jinja").render(context).encode()
        for template, ending in _FILES.items()
    }


def export_c(
    controller: Controller,
    folder: str | os.PathLike[str],
    name: str = "controller",
    *,
    precision: Literal["double", "single"] = "double",
    allow_violated: bool = False,
) -> list[Path]:
    """Write NAME.h, NAME.c and NAME_test.c, and return their paths. The function is NAME_step.

    The header states the sampling time and the verdict. A violated controller needs `allow_violated`.
    With `precision="single"`, every argument, constant and operation is a `float`.
    """
    files = {
        Path(folder, file): content
        for file, content in c_files(controller, name, allow_violated, precision).items()
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_all(files)
    return list(files)


def _activations_used(controller: Controller) -> list[Activation]:
    """Compilers warn of a function that is defined and never called."""
    below, above = controller.inputs.shaped_below, controller.inputs.shaped_above
    uses = [
        *((activation, True) for activation in controller.network.activations),
        (TANH, (below & above).any()),
        (TANH, controller.observer is not None and len(controller.observer.layers) > 1),
        (RAMP, (below != above).any()),
    ]
    return list(dict.fromkeys(activation for activation, is_used in uses if is_used))


def _range(sides: list[float | None]) -> str:
    """Return (lower, upper) in words. A side that is None has no bound."""
    match sides:
        case [None, None]:
            return "none"
        case [lower, None]:
            return f"at least {lower}"
        case [None, upper]:
            return f"at most {upper}"
    return " to ".join(map(str, sides))


def _comment(text: str) -> str:
    """Wrap text for a block comment, without any character that could end it, or join or hide lines."""
    plain = re.sub(r"[^ -~]|[\\?]|(?<=\*)/|(?<=/)\*", "_", text)
    return "\n * ".join(textwrap.wrap(plain, _COMMENT_WIDTH))


def _string(text: str) -> str:
    """Every byte that could end a string, or begin a comment or a trigraph, is escaped."""
    plain = re.sub(rb"[^A-Za-z0-9_ .,()+-]", lambda found: b"\\%03o" % found[0][0], text.encode())
    return f'"{plain.decode()}"'
