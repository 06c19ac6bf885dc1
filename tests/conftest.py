import pytest
from hypothesis import settings

from pipeline import planner
from pipeline.matrix import tiles
from pipeline.runtime import jobs

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture
def small_blocks(monkeypatch):
    """Make small data take the paths of large data: many blocks, segments and tiles, and restaging."""
    monkeypatch.setattr(jobs, "LARGEST_BLOCK", 4000)
    monkeypatch.setattr(jobs, "SMALLEST_BLOCK", 4000)
    monkeypatch.setattr(jobs, "_FEWEST_SEGMENTS", 3)
    monkeypatch.setattr(tiles, "_LONGEST_TILE", 7)


@pytest.fixture
def single_first(monkeypatch):
    """Start with float32 products, as a large job does."""
    monkeypatch.setattr(planner, "SINGLE_FROM_FLOPS", 0)
