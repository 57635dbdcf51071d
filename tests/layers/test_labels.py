"""pandas objects and dictionaries reach a layer by their labels."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from graphopt import ModelError, ModelGraph
from graphopt.layers import ConeProjection, DC3Layer, GraphLayer, HalfSpaceProjection, QPLayer

ASSETS, LIMITS, DAYS = ["oil", "gas", "sun"], ["budget", "risk"], ["Mon", "Tue"]


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_a_qp_is_the_same_in_any_order_of_its_labels(seed):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(3, 3))
    q = pd.DataFrame(5 * rng.normal(size=(2, 3)), DAYS, ASSETS)
    others = {
        "Q": pd.DataFrame(root @ root.T + np.eye(3), ASSETS, ASSETS),
        "G": pd.DataFrame(rng.normal(size=(2, 3)), LIMITS, ASSETS),
        "h": pd.DataFrame(rng.random((2, 2)), DAYS, LIMITS),
    }
    shuffled = {name: table.sample(frac=1, axis=1, random_state=rng) for name, table in others.items()}
    shuffled["Q"], shuffled["h"] = shuffled["Q"].sample(frac=1, random_state=rng), shuffled["h"][::-1]
    layer = QPLayer(duals=True)
    assert_close(layer(q=q, **shuffled), layer(q=q.values, **{name: t.values for name, t in others.items()}))


def test_projections_take_dictionaries_and_series():
    y = {"oil": 3, "gas": 1}
    assert HalfSpaceProjection()(y, pd.Series({"gas": 0, "oil": 1}), 2).tolist() == [2, 1]
    A = pd.DataFrame([[0, 1]], ["size"], ["gas", "oil"])
    assert ConeProjection()(y, A, {"size": 0}, pd.Series([0, 0]), 2).tolist() == pytest.approx([2, 1])


def test_labels_that_differ_are_refused():
    with pytest.raises(ModelError, match=r"G must be labelled by 'oil', 'gas'.*unknown 'sun'"):
        QPLayer()(np.eye(2), {"oil": 1, "gas": 2}, pd.DataFrame({"oil": [1], "sun": [1]}), [1])


def test_the_entries_of_a_graphs_inputs_are_matched():
    graph = ModelGraph()
    m = graph.add_node("node")
    m.a, m.b, m.x = pyo.Param(mutable=True, initialize=0), pyo.Param(mutable=True, initialize=0), pyo.Var()
    m.cost = pyo.Objective(expr=(m.x - m.a - m.b) ** 2)
    (x,) = GraphLayer(graph, [m.a, m.b], [m.x])(pd.Series([1, 2], DAYS), pd.Series([20, 10], DAYS[::-1]))
    assert x.tolist() == pytest.approx([11, 22])


def shares(partial, start, **options):
    return DC3Layer(
        lambda y, x: y.sum(1, keepdim=True) - x,
        lambda y, x: y[:, :2].sum(1, keepdim=True) - 1,
        partial,
        start,
        **options,
    )


def test_dc3_follows_the_labels_of_its_start():
    z, x = torch.tensor([[2.0, 2.0], [-5.0, 0.0]]), torch.full((2, 1), 3.0)
    start, lower = pd.Series(0.0, ASSETS), pd.Series({"sun": -9, "gas": -1, "oil": -2})
    labelled = shares(["gas", "oil"], start, bounds=(lower, None), scale={"oil": 1, "gas": 2, "sun": 7})
    assert_close(labelled(z, x), shares([1, 0], [0, 0, 0], bounds=([-2, -1, -9], None), scale=[2, 1])(z, x))
    assert_close(labelled(z, x), torch.tensor([[1.4, -0.4, 2], [0, -1, 4]]))


def test_dc3_refuses_what_is_ambiguous():
    with pytest.raises(ModelError, match="either labels or places"):
        shares([1, 2], pd.Series(0.0, [1, 2, 3]))
    with pytest.raises(ModelError, match="scale must be labelled by 0, 1"):
        shares([0, 1], np.zeros(3), scale={"oil": 1, "gas": 2})
    with pytest.raises(ModelError, match=r"x must be a tensor.*not DataFrame"):
        shares([0, 1], np.zeros(3))(torch.zeros(1, 2), pd.DataFrame({"total": [1.0]}))
