"""Imports SciPy without `scipy.stats`, which takes as long to import as all of Pyomo.

Pyomo watches for the first `import scipy`, and then imports `scipy.stats` too. This module finds SciPy
without asking that watcher. Pyomo still imports `scipy.stats` by itself when it first uses SciPy. So a
package that uses both imports this module before anything else.

SciPy imports each of its subpackages at its first use, and the first takes a fifth of a second. So modules
that a small solve imports write `scipy.sparse.csr_array`, and not `from scipy.sparse import csr_array`.
"""

import sys
from importlib import import_module

# If SciPy came first, this import would bring in `scipy.stats` at once.
from pyomo.common.dependencies import DeferredImportCallbackFinder

import_module("numpy")  # Pyomo must see this one, to learn its types of numbers.
_finders = sys.meta_path
sys.meta_path = [finder for finder in _finders if not isinstance(finder, DeferredImportCallbackFinder)]
try:
    import_module("scipy")
finally:
    sys.meta_path = _finders
