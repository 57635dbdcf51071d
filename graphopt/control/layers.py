"""The network's arithmetic, written once for numbers and for Pyomo expressions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .signals import Signals


class Layer(NamedTuple):
    #: (outputs, inputs)
    weights: Any
    biases: Any


def forward(
    layers: Sequence[Layer], inputs: Signals, state: Any, tanh: Any, keep: Callable[[Any], Any]
) -> Any:
    """From scaled states to scaled inputs, along the last axis.

    `keep` sees the sums of each layer after the first, and the result, and may put variables in their place.
    """
    signal = state @ layers[0].weights.T + layers[0].biases
    for weights, biases in layers[1:]:
        signal = keep(tanh(signal) @ weights.T + biases)
    below, above = inputs.shaped_below, inputs.shaped_above
    if (below & above).all():
        return keep(tanh(signal))
    result = signal.copy()
    result[..., below & above] = tanh(signal[..., below & above])
    # A smooth ramp from a single bound.
    ramp = signal[..., below != above]
    result[..., below != above] = (ramp + (ramp**2 + 1) ** 0.5) * np.where(below, 0.5, -0.5)[below != above]
    return keep(result)
