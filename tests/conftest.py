import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import settings

import pipeline
from pipeline.commands import scoring, transform
from pipeline.kernels import cutting
from pipeline.linalg import bit_keeping, planner, routes
from pipeline.linalg.solvers import symmetric
from pipeline.runtime import jobs, machine

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as slow all the cases of a `mostly_slow` test but a few, which are the same in every run."""
    cases = defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("mostly_slow"):
            cases[item.nodeid.partition("[")[0], marker.kwargs["quick"]].append(item)
    for (name, quick), own in cases.items():
        random.Random(name).shuffle(own)
        for item in own[quick:]:
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def small_blocks(monkeypatch):
    """Make small data take the paths of large data: many blocks, segments and tiles, and restaging."""
    monkeypatch.setattr(jobs, "LARGEST_BLOCK", 4000)
    monkeypatch.setattr(jobs, "SMALLEST_BLOCK", 4000)
    monkeypatch.setattr(jobs, "_FEWEST_SEGMENTS", 3)
    monkeypatch.setattr(cutting, "LONGEST_SUM", 7)
    monkeypatch.setattr(cutting, "_SHORTEST_BYTES", 0)
    monkeypatch.setattr(machine, "spare_bytes", lambda: 0)


@pytest.fixture
def single_first(monkeypatch):
    """Start with float32 products, as a large job does."""
    monkeypatch.setattr(planner, "SINGLE_FROM_FLOPS", 0)


@pytest.fixture
def compiled(monkeypatch):
    """Use the compiled kernels, as a large job does."""
    monkeypatch.setattr(planner, "COMPILED_FROM_BYTES", 0)
    monkeypatch.setattr(scoring, "SINGLE_FROM_BYTES", 0)
    monkeypatch.setattr(transform, "COMPILED_FROM_BYTES", 0)
    monkeypatch.setattr(routes, "_COMPILING_SECONDS", -1000)


@pytest.fixture
def kept(monkeypatch, small_blocks):
    """Keep the decoded input in memory."""
    monkeypatch.setattr(machine, "spare_bytes", lambda: 10**9)
    monkeypatch.setattr(routes, "_LEAST_GAIN", -1000)
    monkeypatch.setattr(bit_keeping, "_FEWEST_COLUMNS", bit_keeping.PATCH_COLUMNS)
    monkeypatch.setattr(bit_keeping, "_SMALLEST_SLAB", 0)


@pytest.fixture
def rough(monkeypatch, compiled, single_first):
    """Find the modes from a rough scatter matrix, wherever that is allowed."""
    monkeypatch.setattr(symmetric, "PRODUCT_RATE", {4: 1.0, 8: 1.0})


@pytest.fixture(scope="session")
def ostia():
    import iris_sample_data

    with xr.open_dataset(Path(iris_sample_data.path) / "ostia_monthly.nc") as dataset:
        field = dataset.surface_temperature.reset_coords(drop=True).astype(float).load()
    return field.assign_coords(latitude=field.latitude.astype(float))


@pytest.fixture(scope="session")
def ostia_model(ostia):
    return pipeline.fit(ostia, n_components=6, weights="coslat")


@pytest.fixture(scope="session")
def ostia_xeofs(ostia):
    from xeofs.single import EOF

    return EOF(n_modes=6, use_coslat=True, solver="full").fit(ostia, "time")


@pytest.fixture(scope="session")
def ostia_eofs(ostia):
    from eofs.standard import Eof

    return Eof(ostia.values, weights=np.sqrt(np.cos(np.deg2rad(ostia.latitude.values)))[:, None])
