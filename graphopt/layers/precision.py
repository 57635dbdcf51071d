"""What keeps a layer accurate in a model that is trained in mixed precision."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ..errors import ModelError

_HALF = torch.float16, torch.bfloat16


def without_autocast[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Under `torch.autocast`, run a function with that turned off, and with its half tensors in float32.

    An answer that is rounded to three digits would break its constraints, and Newton's method would stall.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        for device in {item.device.type for item in (*args, *kwargs.values()) if isinstance(item, Tensor)}:
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                with torch.autocast(device, enabled=False):
                    widened = {name: _widened(item) for name, item in kwargs.items()}
                    return call(*map(_widened, args), **widened)
        return function(*args, **kwargs)

    return call


def _widened(item: Any) -> Any:
    return item.float() if isinstance(item, Tensor) and item.dtype in _HALF else item


def refuse_half(dtype: torch.dtype) -> None:
    """Refuse a type in which Newton's method cannot meet its tolerances."""
    if dtype in _HALF:
        raise ModelError(
            f"This layer works in its arguments' type, and {dtype} is too coarse for Newton's method. "
            "Give it float32, or call it under torch.autocast, which converts them"
        )
