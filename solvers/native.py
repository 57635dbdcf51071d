"""The IPOPT and MUMPS libraries that CasADi's wheel ships."""

import ctypes
from functools import cache
from importlib.resources import files
from pathlib import Path


@cache
def bundled_library(name: str) -> ctypes.CDLL:
    """Load a library under the versioned name by which its siblings link to it."""
    folder = Path(str(files("casadi")))
    for file in (f"lib{name}.so.3", f"lib{name}.3.dylib", f"lib{name}-3.dll"):
        if (folder / file).exists():
            return ctypes.CDLL(str(folder / file))
    raise ImportError(f"lib{name} is not in {folder}; graphopt needs CasADi's own wheel, which ships it")
