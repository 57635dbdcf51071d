"""Graph-based optimisation for Pyomo."""

from pathlib import Path

import lazy_loader

__version__ = "0.1.0"

# In a checkout, the subpackages `models` and `solvers` lie beside this folder.
_checkout = Path(__file__).parents[1]
if (_checkout / "solvers" / "schur.py").exists():
    __path__.append(str(_checkout))

# The public names are in __init__.pyi. Each is imported at its first use, so that `graphopt --help` is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
