import pytest

from tests.runtime.processes import Cluster


@pytest.fixture
def cluster(tmp_path_factory):
    """A scheduler, so far without workers."""
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()
