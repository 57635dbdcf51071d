"""Optimisation problems and equations as differentiable layers for PyTorch."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError:
    raise ModuleNotFoundError(
        'graphopt.layers needs PyTorch. In the graphopt folder, run: pip install ".[layers]"', name="torch"
    ) from None

from .. import scipy_import as scipy_import
from .completion import SparseJacobian
from .core import LayerError
from .dc3 import DC3Layer
from .equation import EquationLayer
from .graph import GraphLayer
from .projections import ConeProjection, HalfSpaceProjection, PolytopeProjection
from .qp import QPLayer

__all__ = [
    "ConeProjection",
    "DC3Layer",
    "EquationLayer",
    "GraphLayer",
    "HalfSpaceProjection",
    "LayerError",
    "PolytopeProjection",
    "QPLayer",
    "SparseJacobian",
]
