"""Choosing a backend, on machines that lack one thing or another."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from gpukm import KMeans
from gpukm.backends import host
from gpukm.backends.cpu import jit, pool


def run(script, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "GPUKM_BACKEND"}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=Path(__file__).parents[1],
        env=inherited | {"CUDA_VISIBLE_DEVICES": ""} | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_nothing_heavy_loads_until_the_work_adds_up():
    printed = run("""
        import sys, gpukm
        print("sklearn" in sys.modules)
        from sklearn.datasets import load_iris
        X = load_iris().data
        print(gpukm.KMeans(3).fit(X).backend_, "numba" in sys.modules)
        X = X.repeat(200, axis=0)
        used = [gpukm.KMeans(3, init=X[::10_000]).fit(X).backend_ for _ in range(6)]
        print(used[0], used[-1])
    """)
    assert printed == ["False", "numpy False", "numpy cpu"]


def test_without_numba_or_a_gpu_auto_falls_back_and_a_name_raises():
    printed = run("""
        import sys
        sys.modules["numba"] = None
        import gpukm, numpy
        X = numpy.random.default_rng(0).random((200_000, 2))
        print(gpukm.KMeans(200, init="random", max_iter=1).fit(X).backend_)
        for name in ("cpu", "cuda"):
            try:
                gpukm.KMeans(2, backend=name).fit(X)
            except RuntimeError as error:
                print(error)
    """)
    assert printed[0] == "numpy"
    assert "numba" in printed[1]
    assert "CuPy" in printed[2]


def test_kernels_compile_where_no_cache_can_be_written():
    script = """
        import numpy
        from gpukm.backends.cpu import memory
        chunk = memory.CpuMemory().load(numpy.ones((3, 2)), numpy.dtype("f8"))
        print(chunk.n_rows, memory._all_within.stats.cache_path)
    """
    locator = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    assert run(script, NUMBA_CACHE_DIR=f"{os.devnull}/cache", **locator) == ["3 None"]


def test_the_environment_names_the_backend_unless_the_caller_does(monkeypatch):
    X = np.arange(20.0).reshape(10, 2)
    monkeypatch.setenv("GPUKM_BACKEND", "cpu")
    assert KMeans(2).fit(X).backend_ == "cpu"
    assert KMeans(2, backend="numpy").fit(X).backend_ == "numpy"
    monkeypatch.setenv("GPUKM_BACKEND", "gpu")
    with pytest.raises(ValueError, match="GPUKM_BACKEND must be"):
        KMeans(2).fit(X)


def test_the_pool_keeps_order_and_passes_errors_on(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert pool.run(lambda task: task * task, range(100)) == [task * task for task in range(100)]
    with pytest.raises(ZeroDivisionError):
        pool.run(lambda task: 1 / (task - 70), range(100))


@pytest.mark.parametrize("setting", [{"NUMBA_CPU_NAME": "generic"}, {"NUMBA_ENABLE_AVX": "0"}])
def test_kernels_use_no_instructions_that_numba_was_told_to_avoid(setting):
    script = """
        from gpukm.backends.cpu.centers import codes
        print(codes.CODES_PAY, "+avx512bw" in codes.FEATURES)
    """
    assert run(script, **setting) == ["False False"]


def test_damaged_and_unwritable_kernel_caches_cost_only_time(tmp_path):
    script = """
        import numpy, os, pathlib
        from numba.core import caching
        from gpukm.backends.cpu import jit, memory
        load = lambda: memory.CpuMemory().load(numpy.ones((3, 2)), numpy.dtype("f8")).n_rows
        def reload():
            memory._all_within.overloads.clear()
            memory._all_within._reset_overloads()
            return load()
        load()
        for pattern in ("*.nbc", "*.nbi"):
            os.truncate(next(pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).rglob(pattern)), 0)
            print(reload())
        def fail(*_):
            raise OSError("No space left on device")
        memory._all_within._cache.flush()
        caching.IndexDataCacheFile._save_data = fail
        print(reload(), memory._all_within.stats.cache_misses.total())
    """
    assert run(script, NUMBA_CACHE_DIR=str(tmp_path)) == ["3", "3", "3 4"]


def test_ctrl_c_during_compilation_is_raised_after_it():
    steps = []
    with pytest.raises(KeyboardInterrupt), jit._defer_interrupts():
        signal.raise_signal(signal.SIGINT)
        steps.append("compiled")
    assert steps == ["compiled"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_streamed_fit_completes_after_the_main_thread_has_exited():
    script = """
        import threading, numpy, gpukm
        from gpukm.backends.cpu import pool
        X = numpy.random.default_rng(0).random((2000, 2))
        model = gpukm.KMeans(2, max_iter=1, backend="numpy", memory_limit=50_000)
        def fit():
            threading.main_thread().join()
            print(len(model.fit(X).labels_), pool.run(abs, [-1, -2, -3]))
        threading.Thread(target=fit).start()
    """
    assert run(script) == ["2000 [1, 2, 3]"]


def test_the_pool_follows_threadpool_limits(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(pool, "_cores", lambda: 2)
    with threadpool_limits(1):
        assert pool.thread_count() == 1
    with threadpool_limits(2):
        assert pool.thread_count() == 2


@pytest.mark.parametrize(("limit", "expected"), [("1000", 700), ("max", None)])
def test_free_memory_follows_the_containers_limit(monkeypatch, tmp_path, limit, expected):
    files = {"limit": limit, "usage": "900", "memory.stat": "active_file 100\ninactive_file 500\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_CGROUP_FILES", [(tmp_path, "limit", "usage")])
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    assert host.HostMemory().free_bytes() == (expected or 5000)
