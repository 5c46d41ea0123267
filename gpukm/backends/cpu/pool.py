"""The one thread pool. numba's own aborts under two calling threads, or kills forked children."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import joblib
from threadpoolctl import ThreadpoolController

from gpukm.threads import submit_or_run

_BLAS_NAMES = ("OPENBLAS", "MKL", "BLIS")
_MAX_BLAS_THREADS = 64  # OpenBLAS stops here by itself

_cores = cache(joblib.cpu_count)  # honours affinity and container quotas


@cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(_cores(), 8), thread_name_prefix="gpukm")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_executor.cache_clear)


@cache
def _find_threaded_libraries() -> list[Any]:
    """Return the libraries whose thread counts show a `threadpool_limits` block.

    BLAS is left out where the environment limits it alone.
    """
    is_blas_limited = any(f"{name}_NUM_THREADS" in os.environ for name in _BLAS_NAMES)
    user_apis = ["openmp"] if is_blas_limited else ["openmp", "blas"]
    return ThreadpoolController().select(user_api=user_apis).lib_controllers


def thread_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    count = max(1, int(requested)) if requested.isdecimal() else _cores()
    limits = [library.num_threads for library in _find_threaded_libraries()]
    return min([count, *(limit for limit in limits if limit < min(_cores(), _MAX_BLAS_THREADS))])


def spans(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def run[Task, Result](function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """Results in task order, computed by the calling thread and the pool.

    Ctrl-C takes effect between tasks, so keep each well under a second. Where results are added,
    the tasks must not depend on `thread_count`, or the bits of the sum would.
    """
    n_helpers = min(len(tasks), thread_count()) - 1 if len(tasks) > 1 else 0
    if n_helpers == 0:
        return [function(task) for task in tasks]
    waiting = deque(enumerate(tasks))
    results: list[Any] = [None] * len(tasks)

    def drain() -> None:
        try:
            while True:
                try:
                    index, task = waiting.popleft()
                except IndexError:
                    return
                results[index] = function(task)
        finally:
            waiting.clear()

    helpers = [submit_or_run(_executor(), drain) for _ in range(n_helpers)]
    try:
        drain()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return results
