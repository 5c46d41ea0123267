import os

import pytest

import gpukm.backends
from gpukm.protocols import BackendUnavailableError

BACKENDS = [
    "numpy",
    "cpu",
    pytest.param("emulated", marks=pytest.mark.toolchain),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(params=BACKENDS)
def backend_name(request, monkeypatch):
    """The `backend=` argument for each backend in turn; the emulator stands in for "cuda"."""
    if request.param == "emulated":
        from tests.emulator import emulated_backend

        emulated = emulated_backend()
        monkeypatch.setattr("gpukm.backends.cuda.open_backend", lambda: emulated)
        return "cuda"
    if request.param == "cuda":
        try:
            gpukm.backends.open_backend("cuda")
        except BackendUnavailableError as error:
            pytest.skip(str(error))
    return request.param


@pytest.fixture
def backend(backend_name):
    return gpukm.backends.open_backend(backend_name)


@pytest.fixture(params=["numpy", "cpu"])
def host_backend_name(request):
    """For cases too large for the emulator."""
    return request.param


@pytest.fixture
def searched_by_pairs(monkeypatch):
    """Otherwise average and complete linkage on the CPU would store all of a few distances."""
    monkeypatch.setattr("gpukm.backends.cpu.trees.pairs._FEWEST_POINTS", 0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    required = os.environ.get("GPUKM_REQUIRE_TOOLCHAIN") and not item.get_closest_marker("gpu")
    if required and report.skipped and item.get_closest_marker("toolchain"):
        report.outcome = "failed"
        report.longrepr = f"An emulator or NVRTC test may not be skipped here: {report.longrepr}"
    return report
