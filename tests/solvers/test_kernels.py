"""The barrier loop and the check give the same results compiled as they do in Python."""

import hock_schittkowski
import numpy as np
import pyomo.environ as pyo
import pytest

from graphopt import ModelGraph
from graphopt.solvers.ipm.driver import KERNEL


@pytest.mark.parametrize("number", [7, 39, 65, 77, 100, 118])
@pytest.mark.parametrize("split", [False, True])
def test_the_loop_takes_the_same_steps_either_way(number, split, monkeypatch):
    assert KERNEL.ready()
    compiled = hock_schittkowski.build(number, split)[0].solve()
    monkeypatch.setattr(KERNEL, "ready", lambda may_compile: False)
    in_python = hock_schittkowski.build(number, split)[0].solve()
    assert compiled.status == in_python.status == "optimal"
    steps = [
        [(line.objective, line.barrier, line.step_length) for line in each.log]
        for each in (compiled, in_python)
    ]
    np.testing.assert_allclose(*steps, rtol=1e-6, atol=1e-9)


def test_an_error_in_a_callback_passes_through_the_kernel():
    assert KERNEL.ready()
    graph = ModelGraph()
    node = graph.add_node("node")
    node.x = pyo.Var(initialize=3)
    node.cost = pyo.Objective(expr=pyo.cosh(node.x))
    with pytest.raises(ZeroDivisionError):
        graph.solve(callback=lambda progress: 1 / (progress.iteration - 2) > 5)
    assert graph.solve().objective == pytest.approx(1)
