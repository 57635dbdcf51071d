"""A controller as C99, with test vectors."""

import os
import re
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ....errors import ModelError
from ....io.atomic import write_all
from ..activations import RAMP, TANH, Activation
from ..controller import Controller
from .assurance import assurance, check_exportable, status_of

_FILES = {"header": ".h", "source": ".c", "test": "_test.c"}
_VECTORS = 64
_COMMENT_WIDTH = 100


def c_files(controller: Controller, name: str, allow_violated: bool) -> dict[str, bytes]:
    """By file name."""
    check_exportable(controller, allow_violated)
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,23}", name):
        raise ModelError(
            f"The name must be a letter and up to 23 more letters, digits or underscores, not {name!r}"
        )
    controller_signals, observed = controller.ports, controller.ports.observed
    # Some vectors lie beyond the usual range, where limits are reached.
    scaled = np.random.default_rng(0).uniform(-1, 1, (_VECTORS, len(observed)))
    vectors = observed.physical(scaled * np.resize([0.3, 0.5, 1, 5], _VECTORS)[:, None])
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"numbers": _numbers, "number": _number, "string": _string, "comment": _comment}
    arguments = {"state": controller_signals.states} | controller_signals.extras
    context = {
        "name": name,
        "NAME": name.upper(),
        "controller_signals": controller_signals,
        "layers": controller.layers,
        "network": controller.network,
        "activations": _activations_used(controller),
        "arguments": arguments,
        "offsets": dict(zip(arguments, np.cumsum([0, *map(len, arguments.values())]), strict=False)),
        "vectors": np.hstack([vectors, controller.law(vectors)]),
        "inf": np.inf,
        "dt": controller.dt,
        "status": status_of(controller),
        "assurance": assurance(controller),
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
    allow_violated: bool = False,
) -> list[Path]:
    """Write NAME.h, NAME.c and NAME_test.c, and return their paths. The function is NAME_step.

    The header states the sampling time and the verdict. A violated controller needs `allow_violated`.
    """
    files = {
        Path(folder, file): content for file, content in c_files(controller, name, allow_violated).items()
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
        (RAMP, (below != above).any()),
    ]
    return list(dict.fromkeys(activation for activation, is_used in uses if is_used))


def _number(value: float) -> str:
    return repr(float(np.clip(value, -sys.float_info.max, sys.float_info.max)))


def _numbers(values: Iterable[float]) -> str:
    return "{" + ", ".join(map(_number, values)) + "}"


def _comment(text: str) -> str:
    """Wrap text for a block comment, without any character that could end it, or join or hide lines."""
    plain = re.sub(r"[^ -~]|[\\?]|(?<=\*)/|(?<=/)\*", "_", text)
    return "\n * ".join(textwrap.wrap(plain, _COMMENT_WIDTH))


def _string(text: str) -> str:
    """Every byte that could end a string, or begin a comment or a trigraph, is escaped."""
    plain = re.sub(rb"[^A-Za-z0-9_ .,()+-]", lambda found: b"\\%03o" % found[0][0], text.encode())
    return f'"{plain.decode()}"'
