"""The launch layer, and the check of each variant before its first use."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukm.backends.cuda import CudaBackend
from gpukm.backends.cuda.base import KernelCheckError
from gpukm.backends.cuda.programs import Program, variants
from tests.cuda.compiler import every_variant
from tests.emulator import emulated_device

SOURCE = """
extern "C" __global__ void count(REAL* __restrict__ out, /* how many */ int n) {
  out[threadIdx.x] = WRONG == 2 ? __int_as_float(-1) : threadIdx.x * n + WRONG;
}
"""


@pytest.fixture
def counting(tmp_path):
    def probe(backend, variant):
        if not isinstance(backend, CudaBackend):
            return [np.arange(4.0)]
        out = backend.device.empty(4, "f4")
        backend.kernels(program, **variant).launch("count", 1, 4, out, 1)
        return [backend.device.read(out)]

    (tmp_path / "count.cu").write_text(SOURCE)
    program = Program(str(tmp_path / "count.cu"), variants(REAL=["f4"], WRONG=[0, 1, 2]), probe)
    return CudaBackend(emulated_device()), program


@pytest.mark.toolchain
@pytest.mark.parametrize("wrong", [1, 2])
def test_a_wrong_variant_is_reported_once_and_not_used(counting, wrong):
    backend, program = counting
    with pytest.warns(RuntimeWarning, match="failed their check.*differs") as caught:
        assert not backend.usable(program, REAL="f4", WRONG=wrong)
        with pytest.raises(KernelCheckError, match=f"WRONG={wrong}"):
            backend.kernels(program, REAL="f4", WRONG=wrong)
    assert len(caught) == 1
    assert backend.usable(program, REAL="f4", WRONG=0)


@pytest.mark.toolchain
def test_a_probe_must_launch_its_variant(counting):
    backend, program = counting
    idle = Program(program.file, program.variants, lambda *_: [])
    with pytest.warns(RuntimeWarning, match="launched none"):
        assert not backend.usable(idle, REAL="f4", WRONG=0)
    with pytest.raises(LookupError):
        backend.kernels(program, REAL="f8", WRONG=0)


@pytest.mark.toolchain
def test_bad_launches_are_refused(counting):
    backend, program = counting
    kernels = backend.kernels(program, REAL="f4", WRONG=0)
    out = backend.device.zeros(4, "f4")
    wide = backend.device.zeros(4, "f8")
    for values in [(out,), (wide, 1), (np.zeros(4, "f4"), 1), (out, 1.5), (out, 2**31), (out, out)]:
        with pytest.raises(TypeError):
            kernels.launch("count", 1, 4, *values)
    for grid, block, shared in [((1, 65536), 4, 0), (1, (64, 32), 0), (1, 0, 0), (1, 4, 1 << 20)]:
        with pytest.raises(ValueError):
            kernels.launch("count", grid, block, out, 1, shared=shared)
    kernels.launch("count", 0, 4, out, 1)
    assert_array_equal(backend.device.read(out), 0)


@pytest.mark.parametrize(("program", "variant"), every_variant())
def test_every_variant_passes_its_first_use_check(backend, program, variant):
    assert backend.usable(program, **variant)


@pytest.mark.skipif(not find_spec("cupy"), reason="CuPy is not installed.")
def test_cupy_without_a_cache_folder_is_unavailable(tmp_path):
    (tmp_path / "file").touch()
    environment = os.environ | {"CUPY_CACHE_DIR": str(tmp_path / "file" / "cache")}
    command = [sys.executable, "-c", "import gpukm.backends as b; b.open_backend('cuda')"]
    errors = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    assert re.search("BackendUnavailableError.*CUPY_CACHE_DIR", errors)
