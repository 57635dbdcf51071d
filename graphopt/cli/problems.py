"""Finds a control problem by its registered name, or in a user's file."""

import runpy
import sys
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import GraphoptError, ModelError

if TYPE_CHECKING:
    from ..control import ControlProblem


def registered() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group="graphopt.problems")}


def load_problem(reference: str) -> tuple[str, "ControlProblem"]:
    """A short name, and the problem. What `reference` names may be a function that returns one."""
    from ..control import ControlProblem

    file, _, attribute = (
        f"{reference}:problem".rpartition(":") if reference.endswith(".py") else reference.rpartition(":")
    )
    try:
        if file.endswith(".py"):
            name, found = Path(file).stem, _from_file(Path(file), attribute)
        elif reference in registered():
            name, found = reference, registered()[reference].load()
        else:
            known = ", ".join(sorted(registered()))
            raise ModelError(
                f"There is no problem named {reference!r}. Give one of {known}, or file.py:name."
            )
        problem = found() if callable(found) else found
    except (GraphoptError, OSError):
        raise
    except Exception as error:
        raise ModelError(f"Loading {reference} raised {type(error).__name__}: {error}") from error
    if not isinstance(problem, ControlProblem):
        raise ModelError(
            f"{reference} is a {type(problem).__name__}, not a ControlProblem or a function that returns one"
        )
    return name, problem


def _from_file(path: Path, attribute: str) -> object:
    # As when Python runs a script, the file can import its neighbours.
    sys.path.insert(0, str(path.resolve().parent))
    names = runpy.run_path(str(path))
    if attribute not in names:
        raise ModelError(f"{path} does not define {attribute!r}")
    return names[attribute]
