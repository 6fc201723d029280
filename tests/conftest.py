import pytest
from harness import Plane


@pytest.fixture
def plane(tmp_path):
    with Plane(tmp_path / "plane") as plane:
        yield plane


@pytest.fixture
def agent(plane):
    """An online node called "board"."""
    return plane.add("board")
