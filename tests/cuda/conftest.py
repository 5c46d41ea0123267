import os

import pytest

from gpukm.backends.cuda import open_backend
from gpukm.protocols import BackendUnavailableError
from tests.emulator import emulated_backend


@pytest.fixture
def real_backend(monkeypatch):
    try:
        backend = open_backend()
    except BackendUnavailableError as error:
        pytest.skip(str(error))
    if os.environ.get("GPUKM_TEST_UNPOOLED"):  # A pool hides overruns from compute-sanitizer.
        cuda = pytest.importorskip("cupy").cuda

        def allocate(nbytes):
            memory = cuda.Memory(nbytes)
            return memory, memory.ptr

        monkeypatch.setattr(backend.device, "allocate", allocate)
    return backend


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=pytest.mark.toolchain),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def backend(request):
    """In this folder, only the two forms of the CUDA backend."""
    is_real = request.param == "cuda"
    return request.getfixturevalue("real_backend") if is_real else emulated_backend(80)
