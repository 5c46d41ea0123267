from importlib.util import find_spec

import pytest


@pytest.fixture(autouse=True)
def small_collections_stay_in_blocks(monkeypatch):
    """Otherwise the tasks beside the blocks would only be tested on large inputs."""
    if find_spec("dask"):
        monkeypatch.setattr("gpukm.data.dask_gathered._MOST_WORK", 0)


@pytest.fixture(scope="session")
def cluster_client():
    """Two real worker processes on loopback, used only where a test asks for them."""
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            silence_logs=50,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client(cluster_client):
    dask = pytest.importorskip("dask")
    with cluster_client.as_current(), dask.config.set(scheduler="dask.distributed"):
        yield cluster_client


@pytest.fixture(params=["threads", "cluster"])
def scheduler(request):
    pytest.importorskip("dask")
    if request.param == "cluster":
        request.getfixturevalue("client")
    return request.param
