import os
import signal

import pytest
from hypothesis import settings

from graphopt import prepare_kernels
from graphopt.graph.binding import shortcut
from graphopt.solvers import threads
from graphopt.solvers.jit.kernels import Kernel

# A shell's background jobs ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    """Python rounds differently, and tests that compare two solves should not depend on what is cached."""
    # Two kernels take as long to compile as all the others. So one worker begins with those, while another
    # does the rest, and each then finds the other's in the cache.
    if os.environ.get("PYTEST_XDIST_WORKER") == "gw0":
        for kernel in shortcut.BARRIER_KERNEL, shortcut.KERNEL:
            Kernel.ready(kernel)
    prepare_kernels()


@pytest.fixture
def use_cores(monkeypatch):
    """Makes the machine seem to have so many."""
    for name in threads._LIMITING_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return lambda count: monkeypatch.setattr("os.process_cpu_count", lambda: count)
