"""Whole fits: GPU arrays in and out, streaming, and a device that runs out of memory."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukm import KMeans, MiniBatchKMeans
from gpukm.protocols import BadValueError
from tests.emulator import EmulatedArray, EmulatedDevice, emulated_backend
from tests.samples import clustered, same_partition, three_blobs

VALUES = np.random.default_rng(0).integers(-100, 100, size=(70, 35))
LAYOUTS = {
    "plain": lambda X: X,
    "transposed": lambda X: X.T,
    "strided": lambda X: X[1::2, 1::3],
    "misaligned": lambda X: X[1:],
}


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=pytest.mark.toolchain),
        pytest.param("cupy", marks=pytest.mark.gpu),
        pytest.param("torch", marks=pytest.mark.gpu),
    ]
)
def gpu(request, monkeypatch):
    """A backend, with functions that make one library's GPU arrays and bring them back."""
    if request.param == "emulated":
        backend = emulated_backend()
        monkeypatch.setattr("gpukm.backends.cuda.open_backend", lambda: backend)
        return backend, lambda X, lay=np.asarray: EmulatedArray(lay(X)), lambda X: X.values
    backend, library = request.getfixturevalue("real_backend"), pytest.importorskip(request.param)
    options = {"device": "cuda"} if request.param == "torch" else {}
    back = (lambda X: X.cpu().numpy()) if options else (lambda X: X.get())
    return backend, lambda X, lay=lambda X: X: lay(library.asarray(X, **options)), back


@pytest.mark.parametrize("kind", ["f8", "f4", "f2", "i8", "i4", "i2", "i1", "u1", "?"])
def test_gpu_arrays_of_any_type_and_layout_load(gpu, kind):
    backend, to_gpu, _ = gpu
    X, dtype = VALUES.astype(kind), np.dtype("f4" if kind in ("f4", "f2") else "f8")
    for lay in LAYOUTS.values():
        chunk = backend.load(to_gpu(X, lay), dtype)
        assert_array_equal(backend.download_rows(chunk), lay(X).astype(dtype), strict=True)


def test_gpu_arrays_are_checked_and_never_changed(gpu):
    backend, to_gpu, back = gpu
    X = VALUES.astype("f4")
    array = to_gpu(X.copy())
    backend.load(array, X.dtype, unit_rows=True)
    assert_array_equal(back(array), X)
    X[9, 2] = np.inf
    with pytest.raises(BadValueError) as caught:
        backend.load(to_gpu(X, LAYOUTS["transposed"]), X.dtype)
    assert (caught.value.row, caught.value.column) == (2, 9)


@pytest.mark.parametrize("Model", [KMeans, MiniBatchKMeans])
@pytest.mark.parametrize("memory_limit", [None, 30_000])
def test_gpu_arrays_give_gpu_arrays(gpu, Model, memory_limit):
    _, to_gpu, back = gpu
    X, truth = three_blobs(600)
    array = to_gpu(X.astype("f4"))
    model = Model(3, n_init=1, max_iter=5, random_state=0, memory_limit=memory_limit).fit(array)
    labels = model.predict(array)
    assert (model.backend_, type(labels)) == ("cuda", type(array))
    assert same_partition(model.labels_, truth)
    assert_array_equal(back(labels), model.labels_)


@pytest.mark.toolchain
def test_a_dense_gpu_array_is_used_in_place_and_reversed_ones_load():
    backend, X = emulated_backend(), VALUES.astype("f4")
    backend.load(X, X.dtype)
    with backend.device.counting() as counters:
        assert backend.load(EmulatedArray(X), X.dtype).data.address == X.ctypes.data
    assert counters.bytes_to_host + counters.bytes_to_device == 24  # The value range.
    for view in (X[::-1, ::-2], np.broadcast_to(X[0], (9, 35))):
        assert_array_equal(backend.download_rows(backend.load(EmulatedArray(view), X.dtype)), view)


@pytest.mark.parametrize("shape", [(500_000, 9), (2, 2_200_000)], ids=["tall", "wide"])
def test_blocks_larger_than_the_staging_area_arrive_whole(backend, shape):
    X = np.arange(shape[0] * shape[1], dtype=">f8").reshape(shape[::-1]).T
    assert_array_equal(backend.download(backend.upload(X)), X)


def test_a_bad_value_is_found_in_any_piece_of_an_upload(backend):
    is_emulated = isinstance(backend.device, EmulatedDevice)
    X = np.ones((30_001 if is_emulated else 1_400_001, 3), "f4")
    X[7, 0], X[-1, 2] = 2.0**-40, 2.0**50
    assert backend.load(X, X.dtype).data.value_range[:3] == (51, -63, 2.0**50)
    X[-1, 1] = np.nan
    with pytest.raises(BadValueError) as caught:
        backend.load(X, X.dtype)
    assert (caught.value.row, caught.value.column) == (len(X) - 1, 1)


@pytest.mark.toolchain
def test_a_full_device_continues_with_smaller_chunks(monkeypatch):
    backend, X = emulated_backend(), clustered(6000, 16, 4, "f4")
    monkeypatch.setattr("gpukm.backends.cuda.open_backend", lambda: backend)
    options = {"init": X[:4], "max_iter": 2, "tol": 0, "memory_limit": "1GB"}
    KMeans(4, backend="cuda", **options).fit(X[:9])  # First-use checks need more room than this.
    gc.collect()
    initial_bytes = backend.device.used_bytes
    monkeypatch.setattr(backend.device, "capacity", initial_bytes + X.nbytes // 2)
    model = KMeans(4, backend="cuda", **options).fit(X)
    assert backend.device.used_bytes == initial_bytes
    expected = KMeans(4, backend="numpy", **options).fit(X)
    assert_array_equal(model.labels_, expected.labels_)
    assert_allclose(model.cluster_centers_, expected.cluster_centers_, rtol=1e-6)


@pytest.mark.toolchain
@pytest.mark.parametrize("share", [0.25, 4])
def test_device_memory_stays_within_the_limit(monkeypatch, share):
    backend, X = emulated_backend(), clustered(3000, 40, 4, "f4")
    monkeypatch.setattr("gpukm.backends.cuda.open_backend", lambda: backend)
    KMeans(4, init=X[:4], max_iter=1, backend="cuda").fit(X[:9])
    gc.collect()  # The device is shared, and earlier tests' tracebacks hold buffers.
    before = backend.device.peak_bytes = backend.device.used_bytes
    limit = int(share * X.nbytes)
    KMeans(4, init=X[:4], max_iter=2, backend="cuda", memory_limit=limit).fit(X)
    assert backend.device.peak_bytes - before <= limit
    assert backend.device.used_bytes == before


@pytest.mark.gpu
@pytest.mark.parametrize("memory_limit", [None, "20MB"])
def test_a_bfloat16_tensor_with_gradients_from_a_side_stream(real_backend, memory_limit):
    torch = pytest.importorskip("torch")
    X = torch.asarray(clustered(500_000, 40, 8, "f4")).bfloat16()
    exact = X.float().numpy()
    model = KMeans(8, init=exact[:8], max_iter=2, backend="cuda").fit(exact)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = X.cuda().requires_grad_()
        torch.cuda._sleep(10**9)  # The product below is not yet written when predict starts.
        labels = model.set_params(memory_limit=memory_limit).predict(1 * tensor)
        assert_array_equal(labels.cpu().numpy(), model.labels_)


@pytest.mark.gpu
def test_streaming_under_load_gives_the_resident_labels(real_backend):
    """Large enough that copies and kernels really overlap, which no emulator can show."""
    X = clustered(4_000_000, 32, 64, "f4", spread=1)
    options = {"init": X[:256], "max_iter": 4, "tol": 0, "backend": "cuda"}
    resident = KMeans(256, **options).fit(X)
    streamed = KMeans(256, memory_limit=X.nbytes // 2, **options).fit(X)
    assert_allclose(streamed.cluster_centers_, resident.cluster_centers_, atol=1e-3)
    streamed.cluster_centers_ = resident.cluster_centers_
    assert_array_equal(streamed.predict(X), resident.labels_)


@pytest.mark.gpu
@pytest.mark.slow
def test_more_than_two_billion_elements(real_backend):
    X = pytest.importorskip("cupy").zeros((2**24 + 1, 128), "f4")
    X[-1] = 1
    model = KMeans(2, init=np.eye(2)[:, 1:].repeat(128, axis=1), max_iter=1).fit(X)
    assert (model.labels_.sum(), model.labels_[-1]) == (1, 1)
