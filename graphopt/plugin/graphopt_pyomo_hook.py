"""Registers graphopt with Pyomo as soon as a program imports `pyomo.environ`.

Pyomo has no entry point for solvers. So this file is also installed as a top-level module, beside
`graphopt.start` (from Python 3.15) and `graphopt.pth` (before), which call `install` when Python starts.
Every program pays for that, so the module imports next to nothing until a solver is made.
"""

import sys

# As in `typing`, which is not worth importing for it.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

NAME = "graphopt"
DESCRIPTION = "graphopt's interior-point solver, which exploits scenarios and other repeated blocks"


def _solver(**keywords: Any) -> Any:
    from graphopt.plugin import GraphoptSolver

    return GraphoptSolver(**keywords)


def _legacy_solver(**keywords: Any) -> Any:
    from graphopt.plugin import LegacyGraphoptSolver

    return LegacyGraphoptSolver(**keywords)


def register() -> None:
    """Add the name to both of Pyomo's solver factories."""
    from pyomo.contrib.solver.common.factory import SolverFactory

    # A second registration would undo the wrappers that IDAES puts round the first.
    if NAME not in SolverFactory:
        SolverFactory.register(NAME, doc=DESCRIPTION)(_solver, _legacy_solver)


class _EnvironFinder:
    """It finds `pyomo.environ` as Python would, and has `register` run after that module."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "pyomo.environ":
            return None
        from importlib.machinery import PathFinder

        if (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader
        run_module = loader.exec_module

        def run_and_register(module: ModuleType) -> None:
            run_module(module)
            register()

        loader.exec_module = run_and_register
        return spec


def install() -> None:
    """Have `register` run once `pyomo.environ` has been imported."""
    if _EnvironFinder not in sys.meta_path:
        sys.meta_path.insert(0, _EnvironFinder)
