"""Optimisation problems and equations as differentiable layers for PyTorch."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError('graphopt.layers needs PyTorch: pip install "graphopt[layers]"', name="torch")

from .core import LayerError
from .equation import EquationLayer
from .graph import GraphLayer
from .projections import ConeProjection, HalfSpaceProjection, PolytopeProjection
from .qp import QPLayer

__all__ = [
    "ConeProjection",
    "EquationLayer",
    "GraphLayer",
    "HalfSpaceProjection",
    "LayerError",
    "PolytopeProjection",
    "QPLayer",
]
