"""Files that an earlier release saved keep opening, and give the results in expected.json.

Never write these files anew: they stand for the ones that users have.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from graphopt import CheckpointError, ModelError
from graphopt.control import Controller, ControlProblem, train
from graphopt.models import quadtank

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected.json").read_text())


def tank_with_a_slow_valve():
    return ControlProblem(
        {"level": (0, 10)},
        {"valve": (0, 2)},
        lambda x, u: {"level": u.valve - 0.2 * x.level},
        lambda x, u: (x.level - 5) ** 2 + 0.1 * (u.valve - 1) ** 2,
        horizon=8,
        dt=0.5,
        initial={"level": (3, 7)},
        move_penalty={"valve": 0.5},
        rate_limits={"valve": 0.3},
    )


@pytest.mark.parametrize("name", EXPECTED["controllers"])
def test_a_controller_gives_the_same_inputs_and_is_saved_as_it_was(name, tmp_path):
    controller = Controller.load(HERE / name)
    for call in EXPECTED["controllers"][name]:
        arguments = {keyword: value for keyword, value in call.items() if keyword != "u"}
        np.testing.assert_allclose(controller(**arguments), call["u"], rtol=1e-12)
    controller.save(tmp_path / name)
    saved, stored = (json.loads((folder / name).read_text()) for folder in (tmp_path, HERE))
    absent = dict.fromkeys(["dt", "verdict", "bypass", "initial_inputs", "observer"])
    assert saved == stored | {"format_version": 3, "checksum": saved["checksum"]} | absent
    assert Controller.load(tmp_path / name).fingerprint == controller.fingerprint


def test_a_controller_of_version_1_gives_the_same_inputs():
    controller = Controller.load(HERE / "controller_version1.json")
    assert controller([3.0, 0.2]) == pytest.approx([0.9141813224058646, 2.8152084800383053], rel=1e-14)


@pytest.mark.parametrize(
    ("name", "problem"),
    [("checkpoint_tank.json", tank_with_a_slow_valve), ("checkpoint_quadtank_round1.json", quadtank.problem)],
)
def test_a_checkpoint_resumes_and_ends_proved(name, problem, tmp_path):
    expected = EXPECTED["checkpoints"][name]
    # Training writes to its checkpoint.
    copy = shutil.copyfile(HERE / name, tmp_path / name)
    with pytest.raises(CheckpointError, match='Resume it with terminal="none"'):
        train(problem(), checkpoint=copy, **expected["options"])
    result = train(problem(), terminal="none", checkpoint=copy, **expected["options"])
    assert result.resumed and result.verdict.status == "proved"
    assert result.cost == pytest.approx(expected["cost"], rel=0.03)


def test_a_proxy_predicts_the_same_dispatch():
    pytest.importorskip("torch")
    from graphopt.power.proxy import Proxy

    expected, proxy = EXPECTED["proxy"], Proxy.load(HERE / "proxy.json", HERE / "three.m")
    predicted = proxy.predict(expected["Pd"], expected["Qd"], repair=False)
    assert predicted.status.tolist() == expected["status"]
    np.testing.assert_allclose(predicted.cost, expected["cost"], rtol=1e-6)
    np.testing.assert_allclose(predicted.Pg, expected["Pg"], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("proxy.json", "not a controller: its format is 'graphopt-proxy'"),
        ("checkpoint_tank.json", "not a controller: its format is 'graphopt-checkpoint'"),
        ("expected.json", "not a controller: it states no format"),
    ],
)
def test_another_kind_of_file_is_named(name, cause):
    with pytest.raises(ModelError, match=cause):
        Controller.load(HERE / name)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 0}, "version 0, which no controller has"),
        ({"format_version": "2"}, "format_version is not a whole number"),
        ({"format_version": 1}, "checksum does not match"),
        ({"activation": "swish"}, r"At activation: .* not 'swish'"),
    ],
)
def test_a_controller_with_a_wrong_header_is_refused(changes, cause, tmp_path):
    content = json.loads((HERE / "controller_plain.json").read_text()) | changes
    (tmp_path / "c.json").write_text(json.dumps(content))
    with pytest.raises(ModelError, match=cause):
        Controller.load(tmp_path / "c.json")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"checkpoint-1", b"checkpoint-2", "version 2, which needs a newer graphopt"),
        (b'"attempt":1', b'"attempt":0', "At state.attempt"),
        (b'"weights":[', b'"weights":[{},', "At state.weights"),
    ],
)
def test_a_checkpoint_with_a_right_checksum_and_wrong_content_is_refused(old, new, cause, tmp_path):
    members = (HERE / "checkpoint_tank.json").read_bytes().partition(b",")[2].replace(old, new)
    checksum = hashlib.sha256(members).hexdigest().encode()
    (tmp_path / "c.json").write_bytes(b'{"checksum":"' + checksum + b'",' + members)
    with pytest.raises(CheckpointError, match=cause):
        train(tank_with_a_slow_valve(), hidden=[4], checkpoint=tmp_path / "c.json")
