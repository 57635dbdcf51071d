import pytest
from grids import case_text


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Writes a case's tables to a new file."""

    def save(tables):
        (path := tmp_path_factory.mktemp("case") / "grid.m").write_text(case_text(tables))
        return path

    return save
