"""Reading files within limits, and saving results safely, for programs such as the case studies."""

import lazy_loader

# The public names are in __init__.pyi. Each is imported at its first use, since most readers need no pandas.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
