import pytest

from graphopt.compile.blocks import grouping


@pytest.fixture(autouse=True)
def blocks_however_small(monkeypatch):
    """A tiny graph is normally one block, which would leave the Schur complement out of these tests."""
    monkeypatch.setattr(grouping, "_TINY", 0)
