import matplotlib
import pytest
from matplotlib.figure import Figure

from pipeline.plots import cells, maps

matplotlib.use("agg")


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture(autouse=True)
def many_blocks(monkeypatch):
    """So that small results are streamed as large ones are."""
    for module in (cells, maps):
        monkeypatch.setattr(module, "BLOCK_CELLS", 23)
