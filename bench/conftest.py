"""Times gpukm beside its peers and prints the ratios: `python -m pytest bench`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from bench.results import Result, ResultLog
from gpukm.benchmark.records import Call, Contender, Verdict, Workload
from gpukm.benchmark.runtime import Runtime, open_runtime
from gpukm.benchmark.timing import HOST_PAUSE_SECONDS, measure_workload, time_call
from gpukm.cli.arguments import parse_positive_int
from gpukm.protocols import BackendUnavailableError

_HOST_RUNTIME = Runtime("cpu", "CPU")
_LOG_KEY = pytest.StashKey[ResultLog]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.addoption
    add("--rounds", type=parse_positive_int, default=3, help="timed rounds per contender")
    add("--results", type=Path, metavar="FILE", help="append each result as a line of JSON")
    add("--profile-kernels", action="store_true", help="add the time of each CUDA kernel")
    add("--tiny", action="store_true", help="run bench/gpu on tiny inputs, to check the code")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_LOG_KEY] = ResultLog(config.getoption("results"))


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if summary := config.stash[_LOG_KEY].format_summary():
        terminalreporter.section("ratios")
        terminalreporter.write_line(summary)


def open_runtime_or_skip(backend: str, *, checks_on_host: bool = False) -> Runtime:
    try:
        return open_runtime(backend, checks_on_host=checks_on_host)
    except BackendUnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["cpu", "cuda"])
def runtime(request: pytest.FixtureRequest) -> Runtime:
    return open_runtime_or_skip(request.param)


@pytest.fixture
def backend(runtime: Runtime) -> str:
    return runtime.backend


def time_host_call(call: Call) -> float:
    return time_call(_HOST_RUNTIME, call, HOST_PAUSE_SECONDS)[0]


@pytest.fixture
def measure(request: pytest.FixtureRequest, capsys: pytest.CaptureFixture) -> Callable[..., Result]:
    """Measure a `Workload` and record it. The test fails if the check does, or a peer raises."""
    config = request.config

    def run(
        runtime: Runtime, group: str, workload: Workload, target: float | None = None
    ) -> Result:
        name = request.node.name.partition("[")[2].rstrip("]") or request.node.name
        measurement = measure_workload(
            runtime,
            replace(workload, name=name),
            rounds=config.getoption("rounds"),
            profile=config.getoption("profile_kernels"),
        )
        result = Result(group, measurement, target)
        with capsys.disabled():
            config.stash[_LOG_KEY].add_result(result)
        failures = [f"{p.name}: {p.reason}" for p in measurement.peers if p.status == "failed"]
        if problems := measurement.verdict.problems + failures:
            pytest.fail("\n".join(problems), pytrace=False)
        return result

    return run


@pytest.fixture
def race(measure: Callable[..., Result]) -> Callable[..., Result]:
    """Measure a workload that is defined by the test, on host data.

    `check(answer, peer_answers)` asserts that gpukm's answer is right, and may return a note.
    """

    def run(
        group: str,
        call: Call,
        peers: Mapping[str, Call],
        check: Callable[[Any, Mapping[str, Any]], str | None],
        target: float | None = None,
    ) -> Result:
        def make_verdict(answer: Any, peer_answers: Mapping[str, Any]) -> Verdict:
            if peer_answers.keys() != peers.keys():
                return Verdict(problems=["a peer failed, so the answer was not checked"])
            return Verdict(note=check(answer, peer_answers) or "")

        contenders = [Contender(name, lambda peer=peer: peer) for name, peer in peers.items()]
        return measure(
            _HOST_RUNTIME, group, Workload(group, call, contenders, make_verdict), target
        )

    return run


@pytest.fixture
def report(request: pytest.FixtureRequest) -> Callable[[str, str], None]:
    """Print a line that is not a ratio, under a heading."""
    reports = request.config.stash[_LOG_KEY].reports
    return lambda heading, line: reports[heading].append(line)
