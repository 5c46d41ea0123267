"""Checking and timing a workload beside its peers."""

import statistics
import time
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from gpukm.backends import open_backend
from gpukm.benchmark.records import (
    GPUKM,
    Call,
    Contender,
    KernelTime,
    Measurement,
    PeerResult,
    Workload,
)
from gpukm.benchmark.runtime import Runtime

HOST_PAUSE_SECONDS = 0.15  # Idle BLAS and OpenMP threads spin for this long after a call.
# A call that takes this long is sampled once: noise is small beside it.
_HOST_SLOW_SECONDS = 2.0
_GPU_SLOW_SECONDS = 0.1


def time_call(runtime: Runtime, call: Call, pause_seconds: float = 0.0) -> tuple[float, Any]:
    """Return the wall time of `call`, including the device work that it queues, and its result."""
    time.sleep(pause_seconds)
    runtime.synchronize()
    start_time = time.perf_counter()
    result = call()
    runtime.synchronize()
    return time.perf_counter() - start_time, result


def describe_error(error: Exception) -> str:
    """Return the type and message of `error` as one line of at most 300 characters."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


@dataclass
class _Timer:
    """The timing samples of one contender."""

    runtime: Runtime
    call: Call
    pause_seconds: float
    samples: list[float] = field(default_factory=list)

    def warm_up(self, *, needs_warm_up: bool) -> Any:
        """Make the first call and return its answer. A slow call may serve as the one sample."""
        seconds, answer = time_call(self.runtime, self.call, self.pause_seconds)
        if self._is_slow(seconds) and not needs_warm_up:
            self.samples.append(seconds)
        return answer

    def add_sample(self) -> None:
        if not self.samples or not self._is_slow(min(self.samples)):
            self.samples.append(time_call(self.runtime, self.call, self.pause_seconds)[0])

    def _is_slow(self, seconds: float) -> bool:
        return seconds >= (_GPU_SLOW_SECONDS if self.runtime.is_gpu else _HOST_SLOW_SECONDS)


def measure_workload(
    runtime: Runtime,
    workload: Workload,
    *,
    rounds: int = 3,
    profile: bool = False,
    pause: bool = True,
) -> Measurement:
    """Check gpukm's answer, then alternate the contenders for `rounds` rounds and take medians.

    A peer that is not installed, or whose first call raises, is reported as missing or failed.
    `pause` lets thread pools go idle before each call on the host. `profile` adds one call that
    records the time of each CUDA kernel.
    """
    pause_seconds = HOST_PAUSE_SECONDS if pause and not runtime.is_gpu else 0.0
    timers = {GPUKM: _Timer(runtime, workload.run, pause_seconds)}
    answer = timers[GPUKM].warm_up(needs_warm_up=True)
    peer_answers: dict[str, Any] = {}

    def start_peer(peer: Contender) -> PeerResult:
        if missing_modules := [name for name in peer.modules if find_spec(name) is None]:
            reason = f"needs {' and '.join(missing_modules)}"
            return PeerResult(peer.name, "missing", peer.is_comparable, reason=reason)
        try:
            timer = _Timer(runtime, peer.prepare(), pause_seconds)
            peer_answers[peer.name] = timer.warm_up(needs_warm_up=peer.needs_warm_up)
        except Exception as error:
            return PeerResult(peer.name, "failed", peer.is_comparable, reason=describe_error(error))
        timers[peer.name] = timer
        return PeerResult(peer.name, "timed", peer.is_comparable)

    peers = [start_peer(peer) for peer in workload.peers]
    verdict = workload.check(answer, peer_answers)
    work = workload.count_work(answer) if workload.count_work else None
    del answer  # Answers can be gigabytes, which the timed calls need again.
    peer_answers.clear()

    for _ in range(rounds):
        for timer in timers.values():
            timer.add_sample()
    medians = {name: statistics.median(timer.samples) for name, timer in timers.items()}

    measurement = Measurement(workload.name, medians[GPUKM], verdict, peers)
    _add_ratios(measurement, medians)
    if work is not None:
        measurement.gb_per_second = work.byte_count / measurement.seconds / 1e9
        measurement.tflop_per_second = work.flop_count / measurement.seconds / 1e12
    if profile and runtime.backend == "cuda":
        measurement.kernel_times = _profile_kernels(workload.run)
    return measurement


def _add_ratios(measurement: Measurement, medians: dict[str, float]) -> None:
    for peer in measurement.peers:
        if peer.status != "timed":
            continue
        peer.seconds = medians[peer.name]
        peer.ratio = peer.seconds / measurement.seconds
        if peer.is_comparable and (measurement.ratio is None or peer.ratio < measurement.ratio):
            measurement.fastest_peer = peer.name
            measurement.ratio = peer.ratio


def _profile_kernels(call: Call) -> dict[str, KernelTime]:
    """Return the launches and time of each CUDA kernel in `call`, the slowest kernel first."""
    backend: Any = open_backend("cuda")
    with backend.device.record_kernel_times() as times:
        call()
    ordered_names = sorted(times, key=lambda name: times[name][1], reverse=True)
    return {name: KernelTime(*times[name]) for name in ordered_names}
