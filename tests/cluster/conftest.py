import tempfile
from pathlib import Path

import pytest
from harness import Cluster, Valkey


@pytest.fixture
def cluster():
    # pytest's own folders have paths too long for a socket.
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        yield cluster


@pytest.fixture
def valkey(cluster):
    return Valkey(cluster).start()
