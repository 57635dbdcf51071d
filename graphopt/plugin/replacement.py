"""Lets graphopt stand in for IPOPT in libraries that ask for that by name."""

from contextlib import ExitStack

import pyomo.environ as pyo
from pyomo.common.factory import Factory
from pyomo.contrib.solver.common.factory import SolverFactory

from .graphopt_pyomo_hook import DESCRIPTION
from .interface import GraphoptSolver
from .legacy_interface import LegacyGraphoptSolver


def replace_ipopt() -> ExitStack:
    """Make Pyomo's solver factories give graphopt for the names "ipopt" and "ipopt_v2".

    This is for libraries such as parmest and IDAES, which have those names in their code. It holds for the
    rest of the program or, in a `with` statement, until that ends.
    """
    undo = ExitStack()
    for factory, name, solver in [
        (pyo.SolverFactory, "ipopt", LegacyGraphoptSolver),
        (pyo.SolverFactory, "ipopt_v2", LegacyGraphoptSolver),
        (SolverFactory, "ipopt", GraphoptSolver),
    ]:
        # The newer factory's own `register` would also rename the class and write to the other factory.
        undo.callback(Factory.register(factory, name, factory.doc(name)), factory.get_class(name))
        Factory.register(factory, name, DESCRIPTION)(solver)
    return undo
