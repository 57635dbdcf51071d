"""Imports run one way between the packages, and the case studies use documented names alone."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"graphopt": "graphopt", "solvers": "graphopt.solvers", "models": "graphopt.models"}


def imports(folder):
    """Each importing module and the full name that it imports, also within functions and for type hints."""
    for path in (ROOT / folder).rglob("*.py"):
        parent = ".".join([FOLDERS[folder], *path.relative_to(ROOT / folder).parts[:-1]])
        module = f"{parent}.{path.stem}"
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), parent)
                yield from ((module, f"{source}.{alias.name}") for alias in node.names)


def is_within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def package_of(name):
    """The innermost package with this name in it. `solvers`, `models` and `errors` each count as one."""
    for whole in "graphopt.solvers", "graphopt.models", "graphopt.errors", "graphopt.__main__":
        if is_within(name, whole):
            return whole
    parts = name.split(".")
    while not ROOT.joinpath(*parts, "__init__.py").exists():
        parts.pop()
    return ".".join(parts)


@pytest.mark.parametrize(
    ("folder", "barred", "excepted"),
    [
        ("solvers", ("graphopt", "pyomo"), ("graphopt.solvers", "pyomo.contrib.pynumero")),
        ("graphopt", ("graphopt.models",), ()),
    ],
)
def test_direction(folder, barred, excepted):
    names = {name for _, name in imports(folder)}
    assert names
    assert not {name for name in names if is_within(name, *barred) and not is_within(name, *excepted)}


def test_the_wheel_lists_every_package():
    """Setuptools cannot find by itself packages whose folders lie beside their parent's."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join([package, *path.parent.relative_to(ROOT / folder).parts])
        for folder, package in FOLDERS.items()
        for path in (ROOT / folder).rglob("__init__.py")
    }
    assert set(listed) == found


def test_no_packages_import_each_other_in_a_circle():
    needs = defaultdict(set)
    for folder in FOLDERS:
        for module, name in imports(folder):
            if is_within(name, "graphopt") and package_of(name) != package_of(module):
                needs[package_of(module)].add(package_of(name))
    # A circle raises CycleError, which names its packages.
    order = list(TopologicalSorter(needs).static_order())
    assert order.index("graphopt.compile.reading") < order.index("graphopt.graph.store")


def test_the_case_studies_use_documented_names_alone():
    modules = re.findall(r"automodule:: (\S+)", (ROOT / "docs" / "api.rst").read_text())
    used = {name for _, name in imports("models") if is_within(name, "graphopt")}
    used = {name for name in used if not is_within(name, "graphopt.models")}
    assert "graphopt.ModelGraph" in used
    for name in used:
        module, _, member = name.rpartition(".")
        assert module in modules and member in import_module(module).__all__, f"{name} is not documented"


@pytest.mark.parametrize("package", ["graphopt", "graphopt.io", "graphopt.solvers", "graphopt.control"])
def test_each_deferred_name_loads_with_its_docstring(package):
    module = import_module(package)
    assert module.__all__
    assert all(getattr(module, name).__doc__ for name in module.__all__)


CALL_A_CONTROLLER = f"""
from graphopt.control import Controller
controller = Controller.load({str(ROOT / "tests" / "stored" / "controller_plain.json")!r})
controller(controller.ports.observed.center)
"""


@pytest.mark.parametrize(
    ("script", "needless"),
    [
        ("from graphopt import ModelGraph", {"matplotlib", "networkx", "pandas", "torch"}),
        (CALL_A_CONTROLLER, {"casadi", "highspy", "matplotlib", "networkx", "numba", "pandas", "pyomo"}),
        ("import graphopt.cli.export", {"casadi", "numba", "pyomo"}),
        ("import graphopt.power", {"scipy.stats"}),
    ],
    ids=["graph", "controller", "export", "power"],
)
def test_only_what_a_call_needs_is_imported(script, needless):
    command = [sys.executable, "-c", f"{script}\nimport sys; print(*sys.modules)"]
    imported = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert "numpy" in imported
    assert not needless.intersection(imported)
