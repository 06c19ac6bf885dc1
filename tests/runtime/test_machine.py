import resource
from types import SimpleNamespace

import proclimits
import psutil
import pytest

import pipeline
from pipeline.errors import ResourceError
from pipeline.runtime import machine
from tests.reference import low_rank


@pytest.fixture
def limit_rss():
    before = resource.getrlimit(resource.RLIMIT_RSS)
    yield lambda size: resource.setrlimit(resource.RLIMIT_RSS, (size, before[1]))  # Linux does not enforce it
    resource.setrlimit(resource.RLIMIT_RSS, before)


def test_the_default_limit_is_three_quarters_of_the_tightest_one(monkeypatch, limit_rss):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8000))
    monkeypatch.setattr(proclimits, "get_memory_budget", lambda: None)
    assert machine.memory_bytes() == 6000
    monkeypatch.setattr(proclimits, "get_memory_budget", lambda: SimpleNamespace(limit=4000))
    assert machine.memory_bytes() == 3000
    limit_rss(2000)
    assert machine.memory_bytes() == 1500


def test_a_fit_honours_ulimit(limit_rss):
    limit_rss(200_000_000)
    with pytest.raises(ResourceError, match="the limit is 150 MB"):
        pipeline.fit(low_rank(20, 5))


def blas_threads():
    (count,) = {each["num_threads"] for each in machine.blas().info()}
    return count


def test_limits_that_overlap_give_the_caller_its_own_back():
    with machine.blas().limit(limits=3):
        first, second = machine.blas_threads(1), machine.blas_threads(2)
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert blas_threads() == 2
        second.__exit__(None, None, None)
        assert blas_threads() == 3


def test_only_a_small_problem_is_held_to_one_thread():
    with machine.blas().limit(limits=2):
        with machine.blas_for(500):
            with machine.blas_threads(2):
                assert blas_threads() == 2
            assert blas_threads() == 1
        with machine.blas_for(5000):
            assert blas_threads() == 2
        pipeline.fit(low_rank(50, 8), n_components=2)
        assert blas_threads() == 2
