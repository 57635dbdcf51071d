"""The independent check that earns a status, and the repairs for a point that fails it."""
