"""`train` with networks that are made of dense layers."""

import numpy as np
import pyomo.environ as pyo
import pytest
from plants import oscillator

from graphopt import ModelError
from graphopt.control import Network, simulate, train
from graphopt.control.training.fitting import Examples, add_examples, weights_graph
from graphopt.control.training.network import Frame

HIDDEN = (24, 24)


def test_its_expressions_equal_its_controller_with_a_frame_and_a_rate_limit():
    problem = oscillator(rate_limits={"u": 0.5})
    frame = Frame(np.array([0.1, -0.2, 0.0]), np.array([2.0, 0.5, 1.0]), np.array([True, False, True]))
    network = Network.for_problem(problem, HIDDEN).with_frame(frame)
    weights, observed = np.random.default_rng(0).normal(size=network.size) / 4, [0.3, -0.4, 0.2]
    m = pyo.ConcreteModel()
    m.pi = pyo.Var(range(network.size), initialize=dict(enumerate(weights)))
    assert network.is_large
    found = list(map(pyo.value, network.expressions(m.pi, observed)))
    assert found == pytest.approx(network.controller(weights).law(np.array(observed)))


def test_a_fit_charges_each_example_once_when_scenarios_hold_several():
    network, random = Network.for_problem(oscillator(), HIDDEN), np.random.default_rng(0)
    examples, weights = (
        Examples(random.normal(size=(1001, 2)), random.normal(size=(1001, 1))),
        network.initial_weights(),
    )
    graph = weights_graph(network, weights, 0.0)
    add_examples(graph, network, examples, 0.5)
    misses = (
        network.controller(weights).law(examples.observed) - examples.inputs
    ) / network.ports.inputs.unit
    assert len(graph.scenarios["examples"]) < 500
    assert graph.solve(callback=lambda _: True).objective == pytest.approx(0.5 * (misses**2).sum())


@pytest.mark.parametrize("terminal", ["none", "auto"])
def test_it_keeps_the_limits_costs_what_a_small_one_does_and_is_not_called_optimal(terminal):
    problem, starts = oscillator(horizon=8, terminal=terminal), oscillator().grid(3) / 2
    small, large = (train(problem, hidden, starts=starts, verify=False) for hidden in (4, HIDDEN))
    assert large.status == "stalled" and large.cost < 1.01 * small.cost
    assert simulate(problem, large.controller, starts).violation == 0

    again = train(
        problem,
        HIDDEN,
        starts=starts,
        initial_controller=large.controller,
        verify=False,
        callback=lambda now: now.phase == "reduced",
    )
    assert again.cost == pytest.approx(large.cost, rel=1e-9)


def test_a_controller_with_memory_has_a_lower_limit():
    with pytest.raises(ModelError, match="with memory the limit is 6,000"):
        train(oscillator(measurements=lambda x: {"position": x.x1}), (100, 100))
