"""Robust control by projection, against exact arithmetic, cvxpy, SciPy and plants that are solved by hand."""

import itertools
import json
import os
import runpy
import sys

import numpy as np
import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.linalg import null_space
from typer.testing import CliRunner

from graphopt import ModelError

cp = pytest.importorskip("cvxpy", reason="its solvers have no build for Python 3.15")

from graphopt.models import robust  # noqa: E402
from graphopt.models.robust.__main__ import app  # noqa: E402

PENDULUM = {"A": [[0, 1], [2, -0.1]], "B": [[0], [1]], "G": [[0], [0.5]], "C": [[1, 0]]}
QUICK = ["--updates", "2", "--ppo-steps", "0", "--horizon", "0.1", "--starts", "5", "--states", "500"]


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def certificates():
    systems = {
        "synthetic": robust.synthetic(),
        "feedthrough": robust.synthetic(True),
        "microgrid": robust.microgrid(),
    }
    return {name: robust.synthesize(system) for name, system in systems.items()}


@pytest.fixture(params=["synthetic", "feedthrough", "microgrid"])
def certificate(request, certificates):
    return certificates[request.param]


def excess(certificate, x, u):
    """The largest (V̇ + αV)/V over the disturbances, by the Cauchy-Schwarz inequality."""
    s, x, u = certificate.system, np.asarray(x), np.asarray(u)
    Px = x @ certificate.P
    worst = np.linalg.norm(Px @ s.G, axis=1) * np.linalg.norm(x @ s.C.T + u @ s.D.T, axis=1)
    return 2 * ((Px * (x @ s.A.T + u @ s.B.T)).sum(1) + worst) / (Px * x).sum(1) + s.alpha


def holds_exactly(certificate):
    """The block form of the inequality, in rational arithmetic."""
    s = certificate.system
    A, B, G, C, D, P, K = (
        sympy.Matrix(matrix).applyfunc(sympy.Rational)
        for matrix in (s.A, s.B, s.G, s.C, s.D, certificate.P, certificate.K)
    )
    mu, alpha = sympy.Rational(certificate.mu), sympy.Rational(s.alpha)
    corner = P * (A + B * K) + (A + B * K).T * P + alpha * P + (C + D * K).T * (C + D * K) / mu
    block = sympy.Matrix([[corner, P * G], [G.T * P, -sympy.eye(s.disturbances) / mu]])
    return all(min(matrix.LUdecomposition()[1].diagonal()) > 0 for matrix in (P, -block))


def stabilisable_plant(seed, states, actions, feedthrough):
    """With u = Kx, ‖x‖ decays at the rate 1 less the disturbance's 0.8."""
    rng = np.random.default_rng(seed)
    B, K, turn, G, C, D = (
        rng.normal(size=shape)
        for shape in [
            (states, actions),
            (actions, states),
            (states, states),
            (states, 2),
            (2, states),
            (2, actions),
        ]
    )
    D *= feedthrough
    G *= 0.8 / np.linalg.norm(G, 2) / np.linalg.norm(C + D @ K, 2)
    return robust.System(turn - turn.T - np.eye(states) - B @ K, B, G, C, D)


def test_the_synthetic_system_is_the_published_one():
    assert robust.synthetic().A[0, :3] == pytest.approx([1.3315865, 0.71527897, -1.54540029])
    assert not robust.synthetic().D.any() and robust.synthetic(True).D.all()


def test_certificates_hold_in_exact_arithmetic(certificate):
    assert holds_exactly(certificate)


def test_the_gain_of_a_scalar_plant_is_the_one_found_by_hand():
    # With A = 0 and the rest 1, the least S is −k − √(k² − 1), and the objective is S(1 + k²).
    k = -np.linspace(1, 5, 40001)
    best = k[np.argmin((-k - np.sqrt(k**2 - 1)) * (1 + k**2))]
    assert robust.synthesize(robust.System(0, 1, 1, 1, alpha=0)).K.item() == pytest.approx(best, rel=2e-3)
    assert robust.lqr_gain(robust.System(1, 1, 1, 1)).item() == pytest.approx(-1 - np.sqrt(2))


def test_a_certificate_that_does_not_hold_cannot_be_made():
    # V̇ ≤ 2(1 + k + 1)V, so the edge is at k = −2.0005.
    system = robust.System(1, 1, 1, 1)
    assert robust.Certificate(system, [[1]], [[-2.0006]], 1).rate == pytest.approx(0.0012)
    for P, K in (1, -2.0004), (1, -2.0005), (-1, 5), (0, -5), (1, np.nan):
        with pytest.raises(ModelError, match=r"does not hold|finite"):
            robust.Certificate(system, [[P]], [[K]], 1)


def test_a_solver_that_is_wrong_gives_no_guarantee(monkeypatch):
    solve = cp.Problem.solve

    def spoil(problem, *args):
        solve(problem, *args)
        for variable in problem.variables():
            if variable.shape == (1, 2):
                variable.value = -variable.value

    monkeypatch.setattr(cp.Problem, "solve", spoil)
    with pytest.raises(ModelError, match="No certificate was found"):
        robust.synthesize(robust.System(**PENDULUM))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.diag([-1, 3]), [1, 0], [1, 0], [1, 0]), "B has no effect on A's mode at 3"),
        ((np.diag([1, -1]), [1, 0], [0, 2], [0, 1]), "under every disturbance"),
        ((1, 1, 1, 0, 1.5), "under every disturbance"),
    ],
)
def test_an_unstabilisable_plant_is_named(arguments, message):
    with pytest.raises(ModelError, match=message):
        robust.synthesize(robust.System(*arguments))


@pytest.mark.parametrize(
    ("time", "push", "unit"), [(1e3, 1, 1), (1e-2, 1e-6, 1), (1, 1e5, 1e-4), (1, 1, 1e5)]
)
def test_units_do_not_prevent_a_certificate(time, push, unit):
    s, T = robust.synthetic(), np.array([unit, 1, 1, 1, 1])[:, None]
    scaled = robust.System(time * T * s.A / T.T, push * T * s.B, time * push * T * s.G, s.C / T.T / push)
    assert holds_exactly(robust.synthesize(scaled))


def test_the_projection_is_the_nearest_safe_action(certificate):
    s, rng = certificate.system, np.random.default_rng(0)
    x, proposed = rng.normal(size=(8, s.states)), 100 * rng.normal(size=(8, s.actions))
    safe = robust.SafeActions(certificate)
    assert s.alpha < safe.rate < 1.2 * s.alpha
    found = safe(torch.tensor(x), torch.tensor(proposed)).numpy()
    assert abs(found - proposed).max() > 1
    for state, y, nearest in zip(x, proposed, found, strict=True):
        Px, u = certificate.P @ state, cp.Variable(s.actions)
        room = -Px @ (s.A @ state + s.B @ u + safe.rate / 2 * state) / np.linalg.norm(s.G.T @ Px)
        cp.Problem(cp.Minimize(cp.sum_squares(u - y)), [cp.norm(s.C @ state + s.D @ u) <= room]).solve()
        assert nearest == pytest.approx(u.value, abs=2e-5 * np.linalg.norm(y))


def test_an_untrained_network_is_safe_at_100_000_states_only_when_projected(certificate):
    x = robust.sample_states(certificate)
    policy = robust.Policy(certificate).requires_grad_(False)
    policy.network[-1].weight *= 300
    assert excess(certificate, x, policy(x)).max() <= 0

    bare = robust.Policy(certificate, policy.network, project=False)
    expected = certificate.system.alpha - excess(certificate, x[:2000], bare(x[:2000]))
    assert robust.decay_rates(certificate, bare, x[:2000]).numpy() == pytest.approx(expected, abs=1e-8)
    assert expected.min() < -1


@settings(max_examples=20)
@given(
    st.integers(0, 10**6),
    st.integers(1, 5),
    st.integers(1, 3),
    st.sampled_from([0, 0.01, 1]),
    st.integers(-1, 3),
)
def test_any_action_is_made_safe_on_any_stabilisable_plant(seed, states, actions, feedthrough, power):
    certificate = robust.synthesize(stabilisable_plant(seed, states, actions, feedthrough))
    x, safe = robust.sample_states(certificate, 200, seed), robust.SafeActions(certificate)
    noise = torch.tensor(np.random.default_rng(seed).normal(size=(200, actions)))
    assert excess(certificate, x, safe(x, 10.0**power * x.norm(dim=1, keepdim=True) * noise)).max() <= 0
    linear = robust.linear(certificate.K)(x)
    assert ((safe(x, linear) - linear).norm(dim=1) <= 1e-12 * linear.norm(dim=1)).all()


def test_rest_and_states_that_no_disturbance_or_action_moves(certificate):
    s, policy = certificate.system, robust.Policy(certificate)
    blind = [null_space(matrix.T @ certificate.P)[:, 0] for matrix in (s.G, s.B)]
    x = torch.tensor(np.array([np.zeros(s.states), np.full(s.states, 1e-200), *blind]), requires_grad=True)
    u = policy(x)
    u.sum().backward()
    assert not u[:2].any() and excess(certificate, x[2:].detach(), u[2:].detach()).max() <= 0
    assert all(tensor.grad.isfinite().all() for tensor in (x, *policy.parameters()))


@pytest.mark.parametrize("D", [0, 0.5])
def test_with_no_disturbance_the_safe_actions_are_a_half_line(D):
    certificate = robust.synthesize(robust.System(1, 1, 0, 1, D, alpha=1))
    u = robust.SafeActions(certificate)(
        torch.tensor([[2.0], [2.0], [0.0]]), torch.tensor([[9.0], [-9.0], [9.0]])
    )
    assert u[:, 0].tolist() == pytest.approx([-3, -9, 0], abs=1e-4)


def test_gradients_through_the_simulator_match_finite_differences(certificate):
    s, policy = certificate.system, robust.Policy(certificate).requires_grad_(False)
    policy.network[-1].weight *= 30
    simulator = robust.Simulator(s, robust.Ordinary(s), horizon=0.03)
    x = torch.tensor(np.random.default_rng(1).normal(size=(4, s.states)), requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: simulator.run(policy, x, held=True).costs, x, fast_mode=True)


def test_the_simulator_follows_the_differential_equation(certificates):
    s = certificates["feedthrough"].system
    simulator = robust.Simulator(s, robust.Ordinary(s), step=0.005)
    x, u = torch.arange(5.0).double()[None], torch.tensor([[30.0, -20, 10]]).double()
    first = simulator.disturbance(x, u)
    assert first.norm() == pytest.approx(np.linalg.norm(s.C @ x[0].numpy() + s.D @ u[0].numpy()))
    for advance, held in (simulator.advance, False), (simulator.advance_held, True):

        def velocity(_, y, held=held):
            w = first if held else simulator.disturbance(torch.tensor(y)[None], u)
            return s.A @ y + s.B @ u[0].numpy() + s.G @ w[0].numpy()

        expected = solve_ivp(velocity, (0, 0.005), x[0].numpy(), rtol=1e-12, atol=1e-12).y[:, -1]
        assert advance(x, u)[0].numpy() == pytest.approx(expected, abs=1e-7)


def test_the_cost_is_the_integral():
    s = robust.System(0, 1, 0, 0, Q=3, R=2)
    simulator = robust.Simulator(s, robust.Ordinary(s), step=0.002, horizon=0.5)
    cost = simulator.run(lambda x: -x, torch.ones(1, 1).double()).costs.item()
    assert cost == pytest.approx(5 * (1 - np.exp(-1)) / 2, rel=2e-3)


@pytest.mark.parametrize("method", ["simulator", "ppo"])
def test_training_beats_robust_lqr_and_every_applied_action_is_safe(method, certificates):
    certificate, worst = certificates["synthetic"], []

    class Watched(robust.Simulator):
        def advance_held(self, x, u):
            worst.append(excess(certificate, x.detach(), u.detach()).max())
            return super().advance_held(x, u)

    simulator = Watched(certificate.system, robust.Ordinary(certificate.system), horizon=1)
    if method == "ppo":
        policy = robust.train_ppo(certificate, simulator, steps=60_000)
    else:
        robust.train(policy := robust.Policy(certificate), simulator, updates=20)
    assert len(worst) > 200 and max(worst) <= 0

    x = simulator.starts(100, np.random.default_rng(7))
    with torch.no_grad():
        trained, linear = (simulator.run(c, x).costs.mean() for c in (policy, robust.linear(certificate.K)))
        assert trained < 0.8 * linear
        x = robust.sample_states(certificate)
        assert excess(certificate, x, policy(x)).max() <= 0


def test_the_default_network_acts_alike_whatever_the_actions_units(certificates):
    first = certificates["feedthrough"]
    s, unit = first.system, np.array([1e3, 1, 1e-2])
    system = robust.System(s.A, s.B * unit, s.G, s.C, s.D * unit, s.Q, s.R * np.outer(unit, unit))
    second = robust.Certificate(system, first.P, first.K / unit[:, None], first.mu)
    x = torch.tensor(np.random.default_rng(0).normal(size=(5, s.states)))
    u, scaled = (robust.Policy(each, project=False)(x).detach().numpy() for each in (first, second))
    assert scaled * unit == pytest.approx(u)


def test_the_adversary_defeats_lqr_but_not_the_robust_gain(certificates):
    certificate = certificates["synthetic"]
    simulator = robust.Simulator(certificate.system, robust.Ordinary(certificate.system), horizon=1)
    plain, sturdy = (
        robust.score(robust.linear(gain), certificate, simulator, starts=20, states=1000)
        for gain in (robust.lqr_gain(certificate.system), certificate.K)
    )
    assert plain.violations > 0 and plain.adversarial.growth[-1] > 100
    assert sturdy.violations == 0 and sturdy.adversarial.growth[-1] < 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"A": [[0, 1, 2], [3, 4, 5]]}, r"A must be square.*\(2, 3\)"),
        ({"A": [[0, 1], [2]]}, "rows of A are not equally long"),
        ({"B": [[0, 1]]}, "B must have a row for each of A's 2 states"),
        ({"C": [1, 0, 0]}, "C must have a column"),
        ({"D": [1, 2]}, "D must be 1 × 1"),
        ({"G": []}, "G is empty"),
        ({"G": [0, None]}, "G must hold real numbers, not None"),
        ({"G": [0, "0,5"]}, "G must hold real numbers, not '0,5'"),
        ({"G": [0, np.nan]}, "G holds NaN"),
        ({"Q": [[1, 1], [0, 1]]}, "Q must be symmetric"),
        ({"Q": [[1, 2], [2, 1]]}, "Q must be positive semidefinite"),
        ({"R": 0}, "R must be positive definite"),
        ({"alpha": -1}, "alpha must be"),
        ({"d": 0.1}, "'d' is unknown"),
    ],
)
def test_bad_matrices_are_named(change, message, tmp_path):
    (path := tmp_path / "plant.json").write_text(json.dumps(PENDULUM | change))
    with pytest.raises(ModelError, match=rf"plant\.json: .*{message}"):
        robust.read_system(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b"", "not valid JSON"),
        ("a.json", b'{"A": "\xff"}', "not valid JSON"),
        ("a.json", b"[1]", "one object"),
        ("a.json", b'{"A": 1, "B": 1}', "no G and no C"),
        ("a.json", b'{"A": 1, "A": 2}', "twice"),
        ("a.npz", b"PK\x03\x04", "not an archive"),
    ],
)
def test_bad_files_are_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        robust.read_system(tmp_path / name)


def test_files_give_the_same_plant_however_they_are_saved(tmp_path):
    flat = {"A": PENDULUM["A"], "B": [0, 1], "G": [0, 0.5], "C": [1, 0], "R": 2, "alpha": 0.1}
    np.savez(tmp_path / "plant.npz", **flat)
    for encoding in "utf-8-sig", "utf-16":
        (tmp_path / f"{encoding}.json").write_text(json.dumps(flat), encoding)
    for path, key in itertools.product(list(tmp_path.iterdir()), "ABGC"):
        system = robust.read_system(path)
        assert getattr(system, key).tolist() == PENDULUM[key]
        assert (system.R.tolist(), system.alpha) == ([[2]], 0.1)


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    np.savez(tmp_path / "plant.npz", **PENDULUM | {"A": np.array([Marker()])})
    with pytest.raises(ModelError, match="numeric arrays"):
        robust.read_system(tmp_path / "plant.npz")
    assert not (tmp_path / "unpickled").exists()


def test_the_command_saves_a_controller_that_loads(tmp_path):
    (path := tmp_path / "pendulum.json").write_text(json.dumps(PENDULUM))
    result = CliRunner().invoke(app, [str(path), "--out", str(tmp_path), *QUICK])
    assert result.exit_code == 0, result.output
    assert "unprojected network" in result.stdout and "PPO" not in result.stdout
    assert (tmp_path / "pendulum.png").read_bytes().startswith(b"\x89PNG")
    with np.load(tmp_path / "pendulum-certificate.npz") as saved:
        policy = robust.Policy(robust.Certificate(robust.read_system(path), **saved))
    untrained = policy([1, 0])
    policy.load_state_dict(torch.load(tmp_path / "pendulum-network.pt"))
    assert policy([1, 0]) != untrained


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["microgird"], "neither a file nor"),
        (["--step", "0"], "step must be positive"),
        (["--step", "0.5"], "too long"),
        (["--out", "taken"], "taken"),
    ],
)
def test_the_command_refuses_bad_input_in_one_line(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").touch()
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2 and message in result.stderr and result.stderr.count("\n") == 1


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cvxpy", None)
    with pytest.raises(ModuleNotFoundError, match=r'cvxpy.* pip install "\.\[studies\]"'):
        runpy.run_path(robust.__file__)
