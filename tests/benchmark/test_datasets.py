import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from gpukm.benchmark import datasets

IMAGES = np.random.default_rng(0).integers(256, size=(2, 9, 11, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def use_small_images(monkeypatch):
    monkeypatch.setattr(datasets, "load_photographs", lambda: IMAGES)


@pytest.mark.parametrize("window_shape", [(1, 1, 3), (2, 4, 1), (4, 4, 1), (4, 4, 3), (1, 7, 1)])
def test_patches_are_distinct_windows_of_the_images(window_shape):
    images = IMAGES if window_shape[2] == 3 else IMAGES.mean(axis=3, keepdims=True)
    d = np.prod(window_shape)
    expected = sliding_window_view(images, window_shape, axis=(1, 2, 3)).reshape(-1, d)
    actual = datasets.make_patches(len(expected), d)
    assert actual.dtype == np.float32 and actual.flags.c_contiguous
    # Three times a gray level is an integer, so the rows can be compared exactly.
    assert sorted(np.rint(765 * actual).tolist()) == sorted(np.rint(3.0 * expected).tolist())


def test_more_patches_than_positions_are_still_distinct():
    patches = datasets.make_patches(1000, 3)
    assert len(np.unique(patches, axis=0)) == 1000
