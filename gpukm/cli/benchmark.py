"""`gpukm bench`."""

import platform
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sklearn.exceptions import ConvergenceWarning

import gpukm
from gpukm.backends import NAMES
from gpukm.benchmark.ceilings import measure_ceilings
from gpukm.benchmark.formatting import format_ceiling, format_json, format_measurement
from gpukm.benchmark.runtime import Runtime, open_runtime
from gpukm.benchmark.suite import SIZES, TINY_SIZES, iter_workloads
from gpukm.benchmark.timing import measure_workload
from gpukm.protocols import BackendUnavailableError

_LEGEND = """Times are medians of whole warm calls. A peer's ratio is its time over gpukm's.
Rates count the textbook algorithm's work, with the percentage of the highest ceiling."""


def bench(
    backends: Sequence[str] = (),
    rounds: int = 3,
    *,
    tiny: bool = False,
    profile: bool = False,
    as_json: bool = False,
) -> None:
    """Run the suite on `backends`, or on each available one. Raise if an answer check fails."""
    write: Callable[[str], None] = (lambda _: None) if as_json else partial(print, flush=True)
    write(_LEGEND)
    reports = []
    unavailable_backends = {}
    for name in dict.fromkeys(backends or NAMES):
        try:
            runtime = open_runtime(name, checks_on_host=tiny)
        except BackendUnavailableError as error:
            if backends:
                raise
            unavailable_backends[name] = " ".join(str(error).split())
            write(f"\n== {name} backend: unavailable: {unavailable_backends[name]}")
            continue
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            reports.append(_run_suite(runtime, write, rounds, tiny=tiny, profile=profile))
    if as_json:
        versions = {"gpukm": gpukm.__version__, "python": platform.python_version()}
        print(format_json(versions | {"backends": reports, "unavailable": unavailable_backends}, 2))
    failed_workloads = [
        f"{measurement.workload} on {report['backend']}"
        for report in reports
        for measurement in report["measurements"]
        if measurement.verdict.problems
    ]
    if failed_workloads:
        raise RuntimeError(f"The answer check failed for {'; '.join(failed_workloads)}.")


def _run_suite(
    runtime: Runtime, write: Callable[[str], None], rounds: int, *, tiny: bool, profile: bool
) -> dict[str, Any]:
    sizes = TINY_SIZES if tiny else SIZES[runtime.backend]
    write(f"\n== {runtime.backend} backend on {runtime.device_name}")
    if profile and not runtime.is_gpu:
        write("Kernel times are recorded on the cuda backend only.")
    ceilings = measure_ceilings(runtime, sizes.copy_bytes, sizes.matrix_size)
    write("\n".join(["Ceilings", *map(format_ceiling, ceilings)]))
    measurements = []
    for workload in iter_workloads(runtime, sizes):
        runtime.release_cached_memory()
        measurement = measure_workload(
            runtime, workload, rounds=rounds, profile=profile, pause=not tiny
        )
        write(format_measurement(measurement, ceilings))
        measurements.append(measurement)
    return {
        "backend": runtime.backend,
        "device": runtime.device_name,
        "ceilings": ceilings,
        "measurements": measurements,
    }
