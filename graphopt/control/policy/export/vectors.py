"""Test vectors for exported C, with tolerances that suit its precision."""

from typing import NamedTuple

import numpy as np

from ....errors import ModelError
from ....solvers.arrays import Floats
from ..controller import Controller
from ..loop import PackedPolicy
from ..packed import Packed
from .precision import Precision

# Few enough for a small chip's memory, yet with each reach below both in a first step and in a later one.
_VECTORS = 64
# The vectors lie in turn within these multiples of each signal's scale. In the last, limits are reached.
_REACHES = (0.3, 0.5, 1, 5)
# Every so many vectors, one is the first step of a run.
_FIRST_STEP_PERIOD = 5
# The effect of rounding is found by disturbing every constant so many times, and taken so many times over.
_DISTURBANCES = 8
_SAFETY_FACTOR = 16
# No tolerance is smaller than this share of a result's scale, which leaves room for a poor math library.
_LEAST_TOLERANCE = 1e-10
# An export is refused if rounding alone moves an input by this share of its scale.
_USELESS_ROUNDING = 0.01


class Vectors(NamedTuple):
    """The cases that the exported test runs. The first two members have a row for each."""

    #: The observation, and then any memory.
    arguments: Floats
    #: The inputs, and then any next memory, as computed in double precision.
    results: Floats
    #: For each column of the results.
    tolerances: Floats


def vectors_for(controller: Controller, precision: Precision) -> Vectors:
    """Return random cases, or raise `ModelError` if the precision is too coarse for this controller."""
    observed, inputs, generator = controller.ports.observed, controller.inputs, np.random.default_rng(0)
    n_memory = controller.policy.memory_size
    reaches = np.resize(_REACHES, (_VECTORS, 1))
    scaled = generator.uniform(-1, 1, (_VECTORS, len(observed) + n_memory)) * reaches
    has_started = np.arange(_VECTORS)[:, None] % _FIRST_STEP_PERIOD > 0
    seen = precision.rounded(observed.physical(scaled[:, : len(observed)]))
    memory = precision.rounded(has_started * scaled[:, len(observed) :])

    def with_flag(flag: Floats, values: Floats) -> Floats:
        return np.hstack([flag, values]) if n_memory else values

    def results(packed: PackedPolicy) -> Floats:
        known = None if packed.first is None else np.where(has_started, memory, packed.first(seen))
        u, following = packed.step(seen, known)
        return np.hstack([u, with_flag(np.ones((_VECTORS, 1)), following)])

    def disturbed(part: Packed) -> Packed:
        scaling, weights = (
            array * (1 + precision.epsilon * generator.uniform(-1, 1, array.shape))
            for array in (part.scaling, part.weights)
        )
        return part._replace(scaling=scaling, weights=weights)

    expected, packed = results(controller.packed_policy), controller.packed_policy
    trials = [
        results(PackedPolicy(*(disturbed(part) for part in packed if part is not None)))
        for _ in range(_DISTURBANCES)
    ]
    rounding = np.abs(trials - expected).max(axis=(0, 1)) + precision.epsilon * np.abs(expected).max(axis=0)
    # A network that works in the plant's units has scales of 1, so the inputs' spread counts too.
    scales = np.ones(len(rounding))
    scales[: len(inputs)] = np.maximum(inputs.unit, np.ptp(expected[:, : len(inputs)], axis=0) / 2)
    rounding += precision.epsilon * scales
    _check_precision(controller, precision, rounding / scales)
    arguments = np.hstack([seen, with_flag(1.0 * has_started, memory)])
    return Vectors(arguments, expected, _SAFETY_FACTOR * rounding + _LEAST_TOLERANCE * scales)


def _check_precision(controller: Controller, precision: Precision, relative_rounding: Floats) -> None:
    """Raise `ModelError` if a constant is out of range, or if rounding moves an input too far."""
    advice = 'State the plant in deviations from its usual values, or export with precision="double"'
    parts = [part for part in controller.packed_policy if part is not None]
    constants = [array for part in parts for array in (part.weights, part.scaling, part.outputs[:, :2])]
    too_large = max(np.abs(array).max() for array in constants) > precision.largest
    if too_large or not precision.rounded(controller.ports.observed.scale).all():
        raise ModelError(
            f"The controller has a number beyond the range of {precision.name} precision. {advice}"
        )
    inputs = controller.inputs
    for name, share, is_free in zip(
        inputs.names, relative_rounding, inputs.lower < inputs.upper, strict=False
    ):
        if is_free and share > _USELESS_ROUNDING and precision.name == "single":
            raise ModelError(f"Single precision would move {name} by {share:.0%} of its scale. {advice}")
