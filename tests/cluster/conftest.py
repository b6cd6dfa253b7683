"""Every test here runs twice: on CPUs with Gloo, and on the double of CUDA and NCCL."""

import pytest

from support.cluster import Cluster
from support.network import Network


@pytest.fixture(params=["gloo", "nccl-double"])
def on_gpus(request):
    if request.param == "nccl-double":
        request.getfixturevalue("double")
    return request.param == "nccl-double"


@pytest.fixture
def network():
    with Network() as made:
        yield made


@pytest.fixture
def cluster(serve, on_gpus, threaded, tmp_path):
    return Cluster(serve, threaded, on_gpus, tmp_path)
