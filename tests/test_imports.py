"""Imports run one way: models -> graphopt -> solvers."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports(folder, package):
    for path in (ROOT / folder).rglob("*.py"):
        parent = ".".join([package, *path.relative_to(ROOT / folder).parts[:-1]])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield resolve_name("." * node.level + (node.module or ""), parent)


@pytest.mark.parametrize(
    ("folder", "package", "barred", "excepted"),
    [
        (
            "solvers",
            "graphopt.solvers",
            ("graphopt", "pyomo"),
            ("graphopt.solvers", "pyomo.contrib.pynumero"),
        ),
        ("graphopt", "graphopt", ("graphopt.models",), ()),
        (
            "models",
            "graphopt.models",
            ("graphopt.compile", "graphopt.graph", "graphopt.control.", "graphopt.solvers."),
            (),
        ),
    ],
)
def test_direction(folder, package, barred, excepted):
    names = set(imports(folder, package))
    assert names
    assert not {name for name in names if name.startswith(barred) and not name.startswith(excepted)}
