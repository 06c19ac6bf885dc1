import re

import numpy as np
import pytest
import zarr

import pipeline
from pipeline.linalg import planner
from pipeline.runtime import machine
from tests.reference import SOLVERS, sea, store


def metadata_only(folder, shape, chunks, dtype="f4"):
    zarr.create_array(folder / "in.zarr", shape=shape, chunks=chunks, dtype=dtype, overwrite=True)
    return folder / "in.zarr"


@pytest.mark.parametrize(
    ("shape", "chunks", "dtype", "limit", "solver", "restaged"),
    [
        ((1_000_000, 512), (32_768, 512), "f4", 768e6, "covariance", False),
        ((100_000_000, 64), (100_000, 64), "f4", 768e6, "covariance", False),
        ((2000, 360, 720), (1, 360, 720), "f4", 1e9, "gram", True),
        ((1387, 200_000), (1387, 10_000), "i1", 768e6, "gram", False),
        ((100, 10_000_000), (100, 50_000), "f4", 768e6, "gram", False),
        ((240_000, 20_000), (800, 20_000), "f4", 1e9, "krylov", False),
        ((240_000, 20_000), (2000, 2000), "f4", 1e9, "krylov", False),
        ((24_000, 20_000), (800, 20_000), "f4", 1e9, "krylov", True),  # the page cache holds the decoded copy
        ((2_000_000, 512), (2_000_000, 1), "f4", 1e9, "covariance", True),
    ],
)
def test_the_choice_of_solver(shape, chunks, dtype, limit, solver, restaged, monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 16 * 10**9)
    path = metadata_only(tmp_path, shape, chunks, dtype)
    plan = pipeline.plan(path, n_components=20, memory_limit=limit, output=tmp_path / "out")
    assert (plan.solver, plan.restaged) == (solver, restaged)
    assert plan.peak_memory_bytes <= limit and set(plan.passed_over) == set(SOLVERS) - {solver}
    assert plan.scratch_bytes >= restaged * np.prod(shape) * np.dtype(dtype).itemsize
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in.zarr"]


def test_tasks_and_memory_are_bounded_whatever_the_length(tmp_path):
    plans = [
        pipeline.plan(metadata_only(tmp_path, (rows, 512), (16, 512)), output=tmp_path / "out", memory_limit="1GB")
        for rows in (10**8, 5 * 10**10)
    ]
    assert max(plan.tasks for plan in plans) <= 4 * 4096
    assert plans[1].peak_memory_bytes <= 1.01 * plans[0].peak_memory_bytes
    assert plans[1].bytes_read == 2 * 5 * 10**10 * 512 * 4


@pytest.mark.parametrize(
    ("shape", "chunks", "settings", "cause"),
    [
        ((1_000_000, 512), (1_000_000, 512), {}, "One chunk decodes to 2.05 GB"),
        ((24_000, 20_000), (800, 20_000), {"solver": "covariance"}, "use solver: krylov"),
        ((100_000_000, 64), (100_000, 64), {"output": None}, "give an output"),
        ((100, 10), (100, 10), {"memory_limit": "100MB"}, "libraries alone"),
    ],
)
def test_a_refusal_names_the_smallest_limit(shape, chunks, settings, cause, tmp_path):
    path = metadata_only(tmp_path, shape, chunks)
    settings = {"memory_limit": "1GB", "output": tmp_path / "out"} | settings
    with pytest.raises(pipeline.PipelineError, match=cause) as refusal:
        pipeline.fit(path, **settings)
    limit = re.search(r"at least ([\d.]+ \w+)", str(refusal.value))[1]
    needed = pipeline.plan(path, **settings | {"memory_limit": limit}).memory_limit_bytes
    with pytest.raises(pipeline.PipelineError):
        pipeline.plan(path, **settings | {"memory_limit": int(0.98 * needed)})
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in.zarr"]


def test_scratch_that_the_disk_cannot_hold(tmp_path):
    path = metadata_only(tmp_path, (5000, 2_000_000_000), (1, 20_000_000))
    with pytest.raises(pipeline.PipelineError, match="TB of disk"):
        pipeline.fit(path, output=tmp_path / "out", memory_limit="4GB")


@pytest.mark.parametrize("solver", ["covariance", "tsqr", "gram"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scores": False},
        {"scale": "std"},
        {"missing": "mean"},
        {"missing": "drop"},
        {"anomalies": "month", "missing": "mean"},
    ],
)
@pytest.mark.mostly_slow(quick=2)
def test_the_plan_counts_the_reads_that_a_fit_makes(solver, settings, tmp_path):
    path, settings = store(sea(), tmp_path / "in.zarr", {"time": 10}), {"n_components": 3, "solver": solver, **settings}
    assert pipeline.plan(path, **settings).passes == pipeline.fit(path, **settings).dataset.passes


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.mostly_slow(quick=2)
def test_no_solver_that_is_left_unexamined_would_have_won(seed, monkeypatch, tmp_path):
    random = np.random.default_rng(seed)
    shape = [int(10 ** random.uniform(2, 6)) for _ in range(2)]
    path = metadata_only(tmp_path, shape, [min(each, 1000) for each in shape], random.choice(["f4", "f8"]))
    settings = {"n_components": 20, "output": tmp_path / "out", "memory_limit": random.choice(["2GB", "20GB"])}
    monkeypatch.setattr(machine, "spare_bytes", lambda: 10**9)
    quick = pipeline.plan(path, **settings)
    monkeypatch.setattr(planner, "_least_seconds", lambda *_: 0)
    assert vars(quick) == vars(pipeline.plan(path, **settings))
