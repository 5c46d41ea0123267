"""What a fit does to a cluster of real worker processes, and what a lost worker does to a fit."""

import os
import time

import numpy as np
import psutil
import pytest

import gpukm
from gpukm.algorithms.lloyd import lloyd
from gpukm.algorithms.seeding import starts
from gpukm.data import worker
from tests.data.reading import opened

da = pytest.importorskip("dask.array")
futures_of = pytest.importorskip("distributed").futures_of

from gpukm.data.dask_rows import DaskRows  # noqa: E402  (it imports Dask)


def noise(n_rows=40_000):
    """Made on the workers. k-means takes many iterations on it."""
    return da.random.default_rng(0).normal(size=(n_rows, 8), chunks=(n_rows // 6, 8))


START = np.random.default_rng(0).normal(size=(6, 8))
ORPHANS = set()


@pytest.fixture(autouse=True)
def note_orphans(client):
    """Plain Dask computations of earlier tests sometimes leave released tasks on the scheduler."""

    def released(dask_scheduler):
        return [key for key, task in dask_scheduler.tasks.items() if task.state == "released"]

    ORPHANS.clear()
    ORPHANS.update(client.run_on_scheduler(released))


def usage(client):
    """The scheduler's tasks, and the workers' results, reserved bytes and resident bytes."""
    stored = client.run(lambda dask_worker: len(dask_worker.data))
    resident = client.run(lambda: psutil.Process().memory_info().rss)
    return np.array(
        [
            len(set(client.cluster.scheduler.tasks) - ORPHANS),
            sum(stored.values()),
            sum(client.run(worker.kept_bytes).values()),
            sum(resident.values()),
        ]
    )


def wait_until_idle(client):
    deadline = time.monotonic() + 20
    while (found := usage(client))[:3].any():
        assert time.monotonic() < deadline, found
        time.sleep(0.02)
    return found


def test_nothing_grows_with_iterations(client):
    seen = []
    with opened(noise()) as rows:
        lloyd(rows, START, max_iter=16, tol=0, on_step=lambda: seen.append(usage(client)))
    tasks, stored, reserved, resident = np.transpose(seen)
    assert len(seen) == 16
    assert max(tasks) <= 5 * 7  # blocks, stations, and passes that are being forgotten
    assert max(stored) <= 5 * 7
    assert 0 < max(reserved) <= 2 * reserved[0]
    assert resident[-1] - resident[5] < 20e6


def test_repeated_fits_leave_nothing_behind(client):
    models, resident = [], []
    for fit in range(5):
        X = da.full((60_000, 64), 1.0 + fit, chunks=(10_000, 64)) + 1  # 31 MB, cheap to make
        models.append(gpukm.KMeans(1, init=np.ones((1, 64)), max_iter=1, backend="numpy").fit(X))
        resident.append(wait_until_idle(client)[3])
    assert resident[-1] - resident[1] < 62e6  # three fits would leave 92 MB


def test_blocks_that_the_user_persisted_stay(client):
    mine = noise().persist()
    gpukm.KMeans(6, init=START, max_iter=1, backend="numpy").fit(mine)
    assert {future.status for future in futures_of(mine)} == {"finished"}
    assert np.array_equal(mine.compute(), noise().compute(scheduler="sync"))


def test_a_failed_fit_leaves_nothing_behind(client):
    with pytest.raises(ValueError, match="NaN") as held:
        gpukm.KMeans(6, init=START, backend="numpy").fit(da.sqrt(noise()))
    wait_until_idle(client)
    assert held.traceback


def test_the_data_is_never_gathered(client, monkeypatch):
    def take(rows, indices):
        sizes.append(len(indices))
        return original(rows, indices)

    sizes, original = [], DaskRows.take
    monkeypatch.setattr(DaskRows, "take", take)
    monkeypatch.setattr("gpukm.data.dask_source.DaskSource.blocks", None)
    gpukm.KMeans(6, max_iter=1, backend="numpy").fit(noise(120_000))
    assert 0 < sum(sizes) < 20_000


def test_killing_a_worker_changes_nothing(client):
    def step():
        steps.append(None)
        if len(steps) == 3:
            holdings = client.run(lambda: (worker.kept_bytes(), os.getpid()))
            victim = psutil.Process(max(holdings.values())[1])
            victim.kill()
            killed.append(victim)

    steps, killed = [], []
    with opened(noise()) as rows:
        expected = lloyd(rows, START, max_iter=8, tol=0)
        expected_start = next(starts(rows, 6, "k-means++", np.random.default_rng(0)))
    with opened(noise(), memory_limit="2MB") as rows:
        assert np.array_equal(
            next(starts(rows, 6, "k-means++", np.random.default_rng(0))), expected_start
        )
    with opened(noise()) as rows:
        found = lloyd(rows, START, max_iter=8, tol=0, on_step=step)
        start_after_loss = next(starts(rows, 6, "k-means++", np.random.default_rng(0)))
    np.testing.assert_array_equal(start_after_loss, expected_start)
    client.wait_for_workers(2, timeout=20)
    assert not killed[0].is_running()
    assert (found.cost, found.n_iter) == (expected.cost, 8)
    np.testing.assert_array_equal(found.centers, expected.centers)
