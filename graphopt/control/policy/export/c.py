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
from .precision import Precision, precision_named
from .vectors import vectors_for

#: The end of each file's name, by its template.
_FILES = {"header": ".h", "source": ".c", "test": "_test.c"}
_COMMENT_WIDTH = 100  # characters
# C99 guarantees 31 significant characters in an external name, and "_step" is added to this one.
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,23}")


def c_files(
    controller: Controller, name: str, allow_violated: bool, precision: str = "double"
) -> dict[str, bytes]:
    """Return the content of each file that `export_c` writes, by its name."""
    check_exportable(controller, allow_violated)
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ModelError(
            f"The name must be a letter and up to 23 more letters, digits or underscores, not {name!r}"
        )
    ports, observer, arithmetic = controller.ports, controller.observer, precision_named(precision)
    # The arrays that the function reads, by the names of its parameters.
    arguments = {"state" if observer is None else "measured": ports.states} | ports.extras
    written = ["input"] if observer is None else ["memory", "input"]
    parameters = [f"const {arithmetic.c_type} *{kind}" for kind in arguments]
    parameters += [f"{arithmetic.c_type} *{kind}" for kind in written]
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
    environment = _environment(arithmetic)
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
    """Write a controller as C99 that allocates nothing and needs only the math library.

    NAME.h declares the function NAME_step, and states the sampling time and the verdict. NAME.c defines it,
    and NAME_test.c checks its arithmetic on the target.

    Args:
        folder: Where the files go. It is made if need be.
        name: A letter and up to 23 more letters, digits or underscores.
        precision: With "single", every argument, constant and operation is a `float`.
        allow_violated: Whether to export a controller that is known to break a limit.

    Returns:
        The paths of the three files.

    Raises:
        ModelError: For a bad name, a violated controller, or one that single precision would spoil.
        OSError: If the files cannot be written.

    Example:
        >>> from graphopt.models import chen_allgower
        >>> controller = Controller(chen_allgower.problem().ports, [([[-1.0, -1.0]], [0.0])])
        >>> [path.name for path in export_c(controller, "firmware", "plant", precision="single")]
        ['plant.h', 'plant.c', 'plant_test.c']
    """
    files = {
        Path(folder, file): content
        for file, content in c_files(controller, name, allow_violated, precision).items()
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_all(files)
    return list(files)


def _environment(precision: Precision) -> Environment:
    """Return the templates, with the filters that write text and numbers as C."""
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "string": _string,
        "comment": _comment,
        "range": _range,
        "number": precision.number,
        "numbers": precision.numbers,
        "formula": precision.formula,
    }
    return environment


def _activations_used(controller: Controller) -> list[Activation]:
    """Return only those that are called, since compilers warn of a function that is not."""
    below, above = controller.inputs.shaped_below, controller.inputs.shaped_above
    used = list(controller.network.activations)
    observer_has_units = controller.observer is not None and len(controller.observer.layers) > 1
    if (below & above).any() or observer_has_units:
        used.append(TANH)
    if (below != above).any():
        used.append(RAMP)
    return list(dict.fromkeys(used))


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
    """Return a string literal. Each byte that could end it, or begin a comment or a trigraph, is escaped."""
    plain = re.sub(rb"[^A-Za-z0-9_ .,()+-]", lambda found: b"\\%03o" % found[0][0], text.encode())
    return f'"{plain.decode()}"'
