"""Finds a control problem by its registered name or in a user's file, and a controller for it."""

import runpy
import sys
import traceback
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import GraphoptError, ModelError

if TYPE_CHECKING:
    from ..control import Controller, ControlProblem


def registered() -> dict[str, EntryPoint]:
    """Return the problems that installed packages have registered, by name."""
    return {entry.name: entry for entry in entry_points(group="graphopt.problems")}


def load_problem(reference: str) -> tuple[str, ControlProblem]:
    """Return a short name for a problem, and the problem.

    Args:
        reference: A registered name, or file.py:name, or file.py for its `problem`. What it names may be a
            function that returns the problem.

    Raises:
        ModelError: If there is no such problem, or if the user's code raises any error.
    """
    from ..control import ControlProblem

    file, _, attribute = (f"{reference}:problem" if reference.endswith(".py") else reference).rpartition(":")
    try:
        if file.endswith(".py"):
            name, found = Path(file).stem, _from_file(file, attribute)
        elif reference in (entries := registered()):
            name, found = reference, entries[reference].load()
        else:
            known = ", ".join(sorted(entries))
            raise ModelError(
                f"There is no problem named {reference!r}. Give one of {known}, or file.py:name."
            )
        problem = found() if callable(found) else found
    except (Exception, SystemExit) as error:
        # The message points at the last line of the user's own file that was running.
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
        lines = [f"{file}, line {frame.lineno}: " for frame in frames if frame.filename == file]
        kind = "" if isinstance(error, GraphoptError | OSError) else f"{type(error).__name__}: "
        raise ModelError(f"{''.join(lines[-1:])}{kind}{error}") from error
    if not isinstance(problem, ControlProblem):
        raise ModelError(
            f"{reference} is a {type(problem).__name__}, not a ControlProblem or a function that returns one"
        )
    return name, problem


def is_onnx(file: Path) -> bool:
    """Return whether the file's name marks it as ONNX."""
    return file.suffix.lower() == ".onnx"


def load_controller(file: Path, problem: ControlProblem | None) -> Controller:
    """Read a controller.json, or an ONNX network, whose signals only a problem can name."""
    from ..control import Controller

    if not is_onnx(file):
        return Controller.load(file)
    if problem is None:
        raise ModelError(f"{file} does not name its signals or their bounds, so it needs --problem")
    return Controller.from_onnx(file, problem)


def _from_file(file: str, attribute: str) -> object:
    """Run a user's file, and return what it defines under this name."""
    # As when Python runs a script, the file can import its neighbours.
    sys.path.insert(0, str(Path(file).resolve().parent))
    names = runpy.run_path(file)
    if attribute not in names:
        raise ModelError(f"{file} does not define {attribute!r}")
    return names[attribute]
