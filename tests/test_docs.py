"""The Python examples of each page run in order as one script, and the API reference is complete."""

import doctest
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
from checks import run_python

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_examples(page, tmp_path, monkeypatch):
    if page.name == "robust-control.md":
        pytest.importorskip("cvxpy", reason="its solvers have no build for Python 3.15")
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(EXAMPLE.findall(page.read_text("utf-8"))), page.name, "exec"), {})


def test_the_tutorial_on_several_cores_runs_on_two(tmp_path):
    script = tmp_path / "plan.py"
    script.write_text(
        "\n".join(EXAMPLE.findall((ROOT / "docs/tutorials/several-cores.md").read_text("utf-8")))
    )
    run = run_python(script, ranks=2, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("holds 1000 days") == 2 and run.stdout.count("Build") == 1
    assert len((tmp_path / "plan.csv").read_text().splitlines()) == 1 + 2000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def public_names():
    """Each name in the modules that the API reference lists, with what it stands for."""
    for module in re.findall(r"automodule:: (\S+)", (ROOT / "docs" / "api.rst").read_text("utf-8")):
        for name in import_module(module).__all__:
            yield f"{module}.{name}", getattr(import_module(module), name)


def public_members(cls):
    """The methods and properties that a class has from graphopt's own code."""
    for base in cls.__mro__:
        if base.__module__.startswith("graphopt"):
            for name, member in vars(base).items():
                if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
                    yield name


def test_the_examples_in_docstrings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner()
    for name, item in public_names():
        for example in doctest.DocTestFinder().find(item, name):
            runner.run(example)
    failed, attempted = runner.summarize()
    assert attempted and not failed


def test_every_public_name_has_a_docstring():
    missing = []
    for name, item in public_names():
        # A dataclass or a named tuple that has none is given its signature.
        if not item.__doc__ or item.__doc__.startswith(f"{item.__name__}("):
            missing.append(name)
        if inspect.isclass(item):
            members = public_members(item)
            missing += [f"{name}.{each}" for each in members if not inspect.getdoc(getattr(item, each))]
    assert missing == []
