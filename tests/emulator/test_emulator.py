from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukm.backends.cuda.buffers import LaunchPlan
from gpukm.backends.cuda.launch import Kernels
from gpukm.backends.cuda.programs import Program
from tests.emulator import KernelFault, emulated_device

pytestmark = pytest.mark.toolchain

SAMPLES = Program(str(Path(__file__).with_name("samples.cu")), [{}], probe=None).source({})


@pytest.fixture(scope="module")
def device():
    return emulated_device()


@pytest.fixture(scope="module")
def kernels(device):
    return Kernels(device, SAMPLES)


def reverse(device, kernels, bug=0, block=64):
    out = device.empty(128, "f4")
    kernels.launch("reverse", 2, block, device.upload(np.arange(128), "f4"), out, bug)
    return device.read(out)


def test_right_kernel_runs_from_several_threads(device, kernels):
    with ThreadPoolExecutor(3) as pool:
        for out in pool.map(lambda _: reverse(device, kernels), range(30)):
            assert_array_equal(out, np.arange(128).reshape(2, 64)[:, ::-1].ravel())


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        (1, "uninitialised"),
        (2, "out-of-bounds array index"),
        (3, "out-of-bounds read"),
        (4, "uninitialised|race"),
        (5, "race with thread .* shared"),
        (6, "race with another block"),
        (7, "race with thread .* shared"),
        (8, "misaligned"),
        (9, "divergent warp"),
        (10, "out-of-bounds write"),
        (11, "signed overflow"),
        (12, "read-only"),
        (13, "race with thread .* global"),
    ],
)
def test_planted_bug_is_caught(device, kernels, bug, message):
    with pytest.raises(KernelFault, match=message):
        reverse(device, kernels, bug)


def test_divergent_barrier_is_named_with_its_line(device):
    source = 'extern "C" __global__ void f(int n) {\n if (threadIdx.x < n) __syncthreads(); }'
    with pytest.raises(KernelFault, match="divergent barrier: thread 40 misses line 2"):
        Kernels(device, source).launch("f", 1, 64, 40)


def test_launch_bounds_are_enforced(device, kernels):
    with pytest.raises(KernelFault, match="launch bounds"):
        reverse(device, kernels, block=128)


def test_wrong_argument_type_is_caught_below_the_launch_layer(device):
    kernel = device.compile(SAMPLES, ["reverse"], [])["reverse"]
    data = device.zeros(64, "f4")
    arguments = [data, device.zeros(64, "f8"), 0]
    with pytest.raises(KernelFault, match="wrong argument type"):
        device.bind(kernel, LaunchPlan("reverse", (1, 1, 1), (64, 1, 1), 0, b"", arguments))()
    misparsed = "using Count = int;\n#if 0\nusing Count = i64;\n#endif\n"
    with pytest.raises(KernelFault, match="wrong argument type"):
        Kernels(device, misparsed + 'extern "C" __global__ void f(Count count) {}')


def test_collectives(device, kernels):
    values = np.random.default_rng(0).integers(0, 20, 64).astype("i4")
    out, total, sums = device.empty((64, 7), "i4"), device.zeros(1, "u8"), device.empty(64, "f8")
    kernels.launch("collectives", 1, 64, device.upload(values), out, total, sums)
    thread, warps = np.arange(64), values.reshape(2, 32).repeat(32, axis=0)
    expected = [
        values[thread // 8 * 8 + 3],
        values[np.where(thread % 32 >= 2, thread - 2, thread)],
        values[np.where(thread % 16 < 14, thread + 2, thread)],
        (warps % 2).sum(axis=1),
        (warps == values[:, None]).sum(axis=1),
        np.full(64, (values > 4).sum()),
        warps.max(axis=1),
    ]
    assert_array_equal(device.read(out).T, expected)
    assert device.read(total) == values.sum()
    assert_allclose(device.read(sums), np.sqrt(values).sum())


@pytest.mark.parametrize(("stride", "sectors", "conflicts"), [(1, 4, 0), (2, 8, 1), (33, 32, 0)])
def test_counters(device, kernels, stride, sectors, conflicts):
    data, out = device.zeros(32 * stride, "f4"), device.empty(32, "f4")
    with device.counting(requests=True) as counters:
        kernels.launch("strided", 1, 32, data, out, stride, shared=data.nbytes)
        device.read(out)
    (launch,) = counters.launches
    assert (launch.sectors_read, launch.sectors_written) == (sectors, 4)
    assert (launch.shared_requests, launch.bank_conflicts) == (2, conflicts)
    assert (counters.bytes_read(data), counters.bytes_to_host) == (128, 128)


def test_half_conversions_match_numpy(device, kernels):
    random = np.random.default_rng(0)
    values = (random.normal(size=1024) * 2.0 ** random.integers(-27, 18, 1024)).astype("f4")
    values[:6] = 65519.9, 65520, 2.0**-25, 2049, 2051, 0
    narrow, wide = device.empty(1024, "f2"), device.empty(1024, "f4")
    kernels.launch("through_half", 8, 128, device.upload(values), narrow, wide)
    with np.errstate(over="ignore"):
        assert_array_equal(device.read(narrow), values.astype("f2"))
    assert_array_equal(device.read(wide), device.read(narrow))


def product(device, kernels, a, b, bug=0):
    out = device.empty((16, 16), "f4")
    kernels.launch("product", 1, 32, device.upload(a, "f2"), device.upload(b, "f2"), out, bug)
    return device.read(out)


def test_tensor_core_product(device, kernels):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 16, 16))
    assert_array_equal(product(device, kernels, a, b), a @ b.T)
    with pytest.raises(KernelFault, match="in flight"):
        product(device, kernels, a, b, bug=1)
    with pytest.raises(KernelFault, match=r"race|uninitialised"):
        product(device, kernels, a, b, bug=2)


def test_tensor_cores_truncate(device, kernels):
    a = np.full((16, 16), 0.99 * 2.0**-12)
    a[:, 0] = 1
    b = np.where(a == 1, 1, 2.0**-11)
    assert_array_equal(product(device, kernels, a, b), 1)  # Exactly, 1 + 14.8 float32 steps.


def test_memory_is_limited_and_returned():
    device = emulated_device(capacity=1000)
    held = device.empty(600, "u1")
    with pytest.raises(MemoryError):
        device.empty(600, "u1")
    del held
    assert device.free_bytes() == 1000


@pytest.mark.parametrize("d", [1, 32, 37])
def test_distance_tile_is_exact_and_free_of_bank_conflicts(device, kernels, d):
    x = np.random.default_rng(0).integers(-9, 9, (61, d))
    out = device.empty((61, 61), "f4")
    with device.counting(requests=True) as counters:
        kernels.launch("tile_distances", 1, 256, device.upload(x, "f4"), 61, d, out)
    assert_array_equal(device.read(out), ((x[:, None] - x) ** 2).sum(axis=2))
    assert counters.total("shared_requests") > 0
    assert counters.total("bank_conflicts") == 0
