import json
import math
from functools import partial

import numpy as np
import pytest

import gpukm
from gpukm.benchmark import ceilings, timing
from gpukm.benchmark.datasets import make_blobs
from gpukm.benchmark.formatting import format_ceiling, format_json, format_measurement
from gpukm.benchmark.records import Ceiling, Contender, Verdict, Work, Workload
from gpukm.benchmark.runtime import Runtime


class FakeClock:
    """Replaces the `time` module. Only the calls that `make_call` returns advance it."""

    def __init__(self):
        self.now = 0.0
        self.call_names = []

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def make_call(self, name, *durations):
        remaining_durations = iter(durations)

        def call():
            self.call_names.append(name)
            self.now += next(remaining_durations)
            return name

        return call

    def make_peer(self, name, *durations, **options):
        return Contender(name, partial(self.make_call, name, *durations), **options)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "time", fake_clock := FakeClock())
    return fake_clock


def list_answers(answer, peer_answers):
    return Verdict(note=" ".join([answer, *peer_answers.values()]))


def test_ratio_uses_warm_medians_of_the_fastest_comparable_peer(runtime, clock):
    peers = [
        clock.make_peer("slow", 1.0, 1.0, 1.0, 1.0),
        clock.make_peer("fast", 1.5, 0.9, 0.6, 0.5),
        clock.make_peer("half", 0.1, 0.1, 0.1, 0.1, is_comparable=False),
    ]
    run = clock.make_call("gpukm", 9.0, 0.1, 0.2, 0.7)
    workload = Workload("job", run, peers, list_answers, lambda _: Work(4e9, 1e12))
    measurement = timing.measure_workload(runtime, workload, rounds=3)
    assert clock.call_names == ["gpukm", "slow", "fast", "half"] * 4
    assert measurement.verdict.note == "gpukm slow fast half"
    assert (measurement.fastest_peer, measurement.ratio) == ("fast", pytest.approx(3))
    assert [peer.ratio for peer in measurement.peers] == pytest.approx([5, 3, 0.5])
    assert (measurement.gb_per_second, measurement.tflop_per_second) == pytest.approx((20, 5))
    ceiling_records = [Ceiling("copy", "GB/s", 80), Ceiling("product", "TFLOP/s", None, "absent")]
    assert "20 GB/s (25%), 5 TFLOP/s\n" in format_measurement(measurement, ceiling_records)


def test_slow_peer_is_sampled_once_and_compilation_is_never_sampled(runtime, clock):
    peers = [clock.make_peer("slow", 30), clock.make_peer("jit", 30, 4, needs_warm_up=True)]
    workload = Workload("job", clock.make_call("gpukm", 1, 1, 1, 1), peers, list_answers)
    measurement = timing.measure_workload(runtime, workload, rounds=3)
    assert [peer.seconds for peer in measurement.peers] == pytest.approx([30, 4])


def test_missing_and_failing_peers_are_named_and_give_no_ratio(runtime, clock):
    peers = [
        clock.make_peer("absent", modules=["gpukm_absent_module"]),
        Contender("broken", lambda: partial(int, "x")),
    ]
    workload = Workload("job", clock.make_call("gpukm", 1, 1), peers, list_answers)
    measurement = timing.measure_workload(runtime, workload, rounds=1)
    assert [peer.status for peer in measurement.peers] == ["missing", "failed"]
    assert measurement.peers[0].reason == "needs gpukm_absent_module"
    assert (measurement.fastest_peer, measurement.ratio) == (None, None)
    text = format_measurement(measurement)
    assert "missing: absent" in text and "failed: ValueError: invalid literal" in text


@pytest.mark.toolchain
@pytest.mark.parametrize("backend_name", ["emulated"], indirect=True)
def test_profile_lists_the_kernels_of_one_call(backend_name):
    run = partial(gpukm.pairwise_distances, make_blobs(50, 4, 3), backend=backend_name)
    workload = Workload("distances", run, [], lambda *_: Verdict())
    measure = partial(timing.measure_workload, Runtime("cuda", "GPU"), profile=True, pause=False)
    measurements = [measure(workload, rounds=rounds) for rounds in (1, 3)]
    launch_counts = [
        {name: kernel.launch_count for name, kernel in measurement.kernel_times.items()}
        for measurement in measurements
    ]
    assert launch_counts[0] and launch_counts[0] == launch_counts[1]
    text = format_measurement(measurements[0])
    assert all(name in text for name in launch_counts[0])


def test_ceilings_divide_the_work_by_the_shortest_time(runtime, monkeypatch):
    durations = iter([3, 1, 0.5, 2, 4] * 2)
    monkeypatch.setattr(ceilings, "time_call", lambda _, call: (next(durations), call()))
    copy, product = ceilings.measure_ceilings(runtime, copy_bytes=1000, matrix_size=10)
    assert (copy.value, product.value) == pytest.approx((4000 / 1e9, 4000 / 1e12), abs=0)


def test_ceiling_that_cannot_be_measured_has_a_reason(runtime, monkeypatch):
    def raise_import_error(*_):
        raise ImportError("no BLAS")

    monkeypatch.setattr(ceilings, "make_noise", raise_import_error)
    copy, product = ceilings.measure_ceilings(runtime, copy_bytes=1000, matrix_size=10)
    assert copy.value > 0 and product.value is None
    assert format_ceiling(product).endswith("not measured (ImportError: no BLAS)")


def test_json_has_null_for_nan_and_infinity():
    verdict = Verdict({"error": {"a": math.nan, "b": np.inf, "c": 1.5}})
    actual = json.loads(format_json(verdict), parse_constant=pytest.fail)
    assert actual["metrics"] == {"error": {"a": None, "b": None, "c": 1.5}}
