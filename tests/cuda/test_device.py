"""device.py's streams, lifetimes and foreign arrays, on a stand-in for CuPy that runs work late."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukm import KMeans
from gpukm.backends import choose_backend
from gpukm.backends.cuda import open_backend
from gpukm.backends.cuda.buffers import Limits
from gpukm.protocols import BackendUnavailableError
from tests.emulator import late_cupy
from tests.samples import clustered

pytestmark = pytest.mark.toolchain

X = np.arange(60, dtype="f4").reshape(20, 3) - 7


@pytest.fixture(autouse=True)
def cupy(monkeypatch):
    return late_cupy.install(monkeypatch)


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


class Tensor:
    """Refuses to export what PyTorch or CuPy would refuse."""

    __module__ = "torch"

    def __init__(self, array, dtype="torch.int32", requires_grad=False):
        self.array, self.dtype, self.requires_grad = array, dtype, requires_grad
        self.shape, self.__dlpack_device__ = array.shape, array.__dlpack_device__

    def detach(self):
        return Tensor(self.array, self.dtype)

    def view(self, dtype):
        return Tensor(self.array, dtype, self.requires_grad)

    def __dlpack__(self):
        assert not self.requires_grad and self.dtype != "torch.bfloat16"
        return self.array


@pytest.fixture
def torch(monkeypatch):
    stand_in = SimpleNamespace(int16="torch.int16", from_dlpack=Tensor, Tensor=Tensor)
    monkeypatch.setitem(sys.modules, "torch", stand_in)


def test_a_dropped_chunk_is_not_overwritten_before_its_kernels_have_run():
    backend = open_backend()
    taken = backend.take(backend.load(X, X.dtype), np.arange(20))
    backend.load(-X, X.dtype)
    assert_array_equal(backend.download_rows(taken), X)


def test_an_upload_outlives_its_host_array():
    backend = open_backend()
    buffers = [backend.upload(X + offset) for offset in range(9)]
    for offset, buffer in enumerate(buffers):
        assert_array_equal(backend.download(buffer), X + offset)


def test_large_copies_pass_through_the_pinned_areas():
    backend, values = open_backend(), np.arange(5_000_000)
    assert_array_equal(backend.download(backend.upload(values)), values)


def test_a_loader_thread_waits_for_the_users_stream(cupy):
    backend = open_backend()
    with cupy.cuda.Stream(non_blocking=True):
        chunk = in_another_thread(backend.load, cupy.asarray(X), X.dtype)
    assert chunk.data.is_borrowed
    assert_array_equal(backend.download_rows(chunk), X)


def test_a_streamed_fit_on_the_second_gpu_leaves_the_first_alone(cupy):
    rows = clustered(400, 3, 4, "f4")
    options = {"init": rows[:4], "max_iter": 2, "memory_limit": 20_000}
    elsewhere = cupy.asarray(rows)
    late_cupy.gpus_opened.clear()
    cupy.cuda.runtime.setDevice(1)
    model = KMeans(4, backend="cuda", **options).fit(rows)
    assert_array_equal(model.labels_, KMeans(4, backend="numpy", **options).fit(rows).labels_)
    assert_array_equal(model.predict(cupy.asarray(rows)).get(), model.labels_)
    assert late_cupy.gpus_opened == {1}
    with pytest.raises(ValueError, match="on GPU 0, but the current GPU is 1"):
        model.predict(elsewhere)


def test_bfloat16_tensors_that_record_gradients_load(cupy, torch):
    backend, bits = open_backend(), (X.view("i4") >> 16).astype("i2")
    tensor = Tensor(cupy.asarray(bits).T, "torch.bfloat16", requires_grad=True)
    assert_array_equal(backend.download_rows(backend.load(tensor, X.dtype)), X.T, strict=True)


def test_a_subclass_gets_its_librarys_arrays(cupy, torch):
    class Features(Tensor):
        pass

    found = open_backend().export([X[:7], X[7:]], Features(cupy.asarray(X)))
    assert type(found) is Tensor
    assert_array_equal(found.array.values, X)


def test_an_export_does_not_overwrite_memory_that_another_stream_still_reads(cupy):
    backend, seen, side = open_backend(), [], cupy.cuda.Stream(non_blocking=True)
    like = cupy.asarray(X[:1])
    values = backend.export([X], like).values
    side.queue(lambda: seen.append(values.copy()))
    backend.export([-X], like)
    side.synchronize()
    assert_array_equal(seen[0], X)


def test_without_a_compiler_auto_warns_once_and_takes_the_host(cupy, monkeypatch):
    def no_headers(**_):
        raise RuntimeError("Failed to find CUDA headers.")

    monkeypatch.delenv("GPUKM_BACKEND", raising=False)
    cupy.RawModule = no_headers
    with pytest.warns(RuntimeWarning, match="CUDA headers") as caught:
        assert choose_backend("auto", 1, 1e12).name != "cuda"
        with pytest.raises(BackendUnavailableError, match=r"CUDA headers.*backend='cpu'"):
            open_backend()
    assert len(caught) == 1


def test_a_full_gpu_is_unavailable_until_it_has_room(cupy):
    def full(_):
        raise MemoryError("Out of memory.")

    pool = cupy.get_default_memory_pool()
    malloc, pool.malloc = pool.malloc, full
    with pytest.raises(BackendUnavailableError, match="Out of memory"):
        open_backend()
    pool.malloc = malloc
    assert open_backend().name == "cuda"


def test_out_of_memory_while_loading_a_module_does_not_disable_its_kernels(cupy):
    def fail_to_load(**_):
        raise late_cupy.CUDAError(status=2)

    raw_module, cupy.RawModule = cupy.RawModule, fail_to_load
    with pytest.raises(BackendUnavailableError, match="is full"):
        open_backend()
    cupy.RawModule = raw_module
    assert open_backend().name == "cuda"


def test_large_copies_use_pageable_memory_if_pinning_fails(cupy, caplog):
    def fail_to_pin(_):
        raise late_cupy.CUDAError(status=2)

    cupy.cuda.alloc_pinned_memory = fail_to_pin
    backend, values = open_backend(), np.arange(5_000_000)
    assert_array_equal(backend.download(backend.upload(values)), values)
    assert "No pinned memory" in caplog.text


def test_pinned_input_is_not_staged_and_may_change_after_the_upload(cupy):
    values = cupy.cuda.alloc_pinned_memory(16_000_000).view(np.int64)
    values[:] = np.arange(len(values))
    backend = open_backend()
    cupy.cuda.alloc_pinned_memory = None  # Staging would call it.
    buffer = backend.upload(values)
    values[:] = 0
    assert_array_equal(backend.download(buffer[-9:]), np.arange(len(values))[-9:])


def test_a_replaced_cupy_allocator_is_not_used(cupy):
    foreign_allocations = []
    cupy.cuda.alloc = foreign_allocations.append
    rows = clustered(400, 3, 4, "f4")
    model = KMeans(4, init=rows[:4], max_iter=2, backend="cuda").fit(rows)
    assert (model.n_iter_, foreign_allocations) == (2, [])


def test_a_forked_child_is_told_why_it_has_no_gpu(monkeypatch):
    open_backend()
    monkeypatch.setattr(os, "getpid", os.getppid)
    with pytest.raises(BackendUnavailableError, match="spawn"):
        open_backend()


def test_dask_threads_use_the_callers_gpu(cupy):
    da = pytest.importorskip("dask.array")
    rows = clustered(400, 3, 4, "f4")
    late_cupy.gpus_opened.clear()
    cupy.cuda.runtime.setDevice(1)
    model = KMeans(4, init=rows[:4], max_iter=2, backend="cuda").fit(da.from_array(rows, 100))
    assert_array_equal(model.labels_.compute(), model.predict(rows))
    assert late_cupy.gpus_opened == {1}


def test_starts_and_weights_may_be_any_dlpack_array(cupy):
    class ForeignArray:
        def __init__(self, values):
            self._array = cupy.asarray(values)
            self.__dlpack_device__ = self._array.__dlpack_device__

        def __dlpack__(self):
            return self._array

    rows, weights = clustered(60, 3, 4, "f4"), np.arange(60.0)
    expected = KMeans(4, init=rows[:4], backend="numpy").fit(rows, sample_weight=weights)
    actual = KMeans(4, init=ForeignArray(rows[:4]), backend="numpy")
    actual.fit(rows, sample_weight=ForeignArray(weights))
    assert_array_equal(actual.cluster_centers_, expected.cluster_centers_)


@pytest.mark.parametrize(
    ("architecture", "needs_float64", "is_cuda"),
    [(75, True, False), (89, True, False), (89, False, True), (90, True, True)],
)
def test_auto_weighs_the_cards_float64_rate(monkeypatch, architecture, needs_float64, is_cuda):
    monkeypatch.delenv("GPUKM_BACKEND", raising=False)
    monkeypatch.setattr("gpukm.backends.cpu_count", lambda **_: 16)
    open_backend().device.limits = Limits("a card", architecture, 80, 64 << 10)
    assert (choose_backend("auto", 1, 1e12, needs_float64=needs_float64).name == "cuda") == is_cuda
