"""Pictures of a graph. Importing this loads Matplotlib."""

from .layout import draw_layout
from .sparsity import draw_kkt

__all__ = ["draw_kkt", "draw_layout"]
