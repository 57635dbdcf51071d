import signal
from importlib import import_module

import pytest
from hypothesis import settings

from graphopt.solvers import threads
from graphopt.solvers.jit.kernels import kernels_ready

# A shell's background jobs ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    """Python rounds differently, and tests that compare two solves should not depend on what is cached."""
    import_module("graphopt.graph")
    assert kernels_ready()


@pytest.fixture
def use_cores(monkeypatch):
    """Makes the machine seem to have so many."""
    for name in threads._LIMITING_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return lambda count: monkeypatch.setattr("os.process_cpu_count", lambda: count)
