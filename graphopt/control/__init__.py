"""Optimize and train: from a control problem to a proved neural controller, by one large NLP."""

import lazy_loader

# The public names are in __init__.pyi. Each is imported at its first use, since a saved controller needs
# neither Pyomo nor the solvers.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
