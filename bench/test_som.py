"""Self-organising maps beside MiniSom's batch training, for the same number of passes."""

import pytest

import gpukm
from bench import datasets
from gpukm.benchmark.datasets import sample_rows

MiniSom = pytest.importorskip("minisom").MiniSom

PASSES = 20
WORKLOADS = {
    "pixels-10000x3-10x10": (datasets.pixels, 10_000, (10, 10)),
    "flights-10000x8-10x10": (datasets.flights, 10_000, (10, 10)),
    "patches-3000x64-15x15": (datasets.patches, 3000, (15, 15)),
    "fashion-1500x784-8x8": (datasets.fashion, 1500, (8, 8)),
}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_map(race, backend, workload):
    load, n, grid = WORKLOADS[workload]
    X = sample_rows(load(), n)

    def minisom():
        model = MiniSom(*grid, X.shape[1], random_seed=0)
        model.random_weights_init(X)
        model.train_batch_offline(X, PASSES)
        return model

    def check(ours, peers):
        fit = [model.quantization_error(X) for model in (ours, peers["MiniSom"])]
        order = [model.topographic_error(X) for model in (ours, peers["MiniSom"])]
        note = "quantisation {:.4g} against {:.4g}; topographic {:.2f} against {:.2f}"
        assert fit[0] <= fit[1], note.format(*fit, *order)
        return note.format(*fit, *order)

    ours = gpukm.SelfOrganizingMap(grid, max_iter=PASSES, backend=backend)
    race("Self-organising map", lambda: ours.fit(X), {"MiniSom": minisom}, check, 20)
