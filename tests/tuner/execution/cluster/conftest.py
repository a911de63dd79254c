from contextlib import ExitStack, closing

import pytest

from tests.tuner.execution.cluster.jobs import Notes
from tuner.execution.cluster.entry import open_cluster
from tuner.execution.cluster.request import ClusterRequest


@pytest.fixture
def make_cluster(tmp_path):
    pytest.importorskip("distributed", reason="the `cluster` extra is not installed")
    from tests.tuner.execution.cluster.nodes import Cluster

    with ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(closing(Cluster(tmp_path / "nodes", *flags, **options)))
    assert not (tmp_path / "nodes" / "stray").exists()


@pytest.fixture
def cluster(make_cluster):
    return make_cluster()


@pytest.fixture
def notes():
    return Notes()


@pytest.fixture
def connect(make_cluster, tmp_path, notes):
    def connect(address):
        executor = open_cluster(ClusterRequest((), address, set(), False), tmp_path, notes)
        return stack.enter_context(closing(executor))

    with ExitStack() as stack:
        yield connect
