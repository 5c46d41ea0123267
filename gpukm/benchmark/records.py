"""The definition of a workload, and the records of measuring one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

GPUKM = "gpukm"

Call = Callable[[], Any]


@dataclass(frozen=True)
class Contender:
    """One implementation of a workload.

    `prepare` does the untimed setup and returns the call to time. `modules` must be installed.
    With `needs_warm_up`, the first call is never a timing sample, since it compiles or loads
    kernels. Without `is_comparable`, the time is reported but does not enter the workload's ratio.
    """

    name: str
    prepare: Callable[[], Call]
    modules: Sequence[str] = ()
    needs_warm_up: bool = False
    is_comparable: bool = True


@dataclass
class Verdict:
    """The result of an answer check. `metrics[metric][contender]` is a measured quality."""

    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    note: str = ""

    def require(self, condition: Any, problem: str) -> None:
        """Record `problem` unless `condition` is true."""
        if not condition:
            self.problems.append(problem)


class Work(NamedTuple):
    """The memory traffic and arithmetic of the textbook algorithm, with no work skipped."""

    byte_count: float
    flop_count: float


@dataclass(frozen=True)
class Workload:
    """gpukm's call `run`, and `check(answer, peer_answers)`, which judges its return value."""

    name: str
    run: Call
    peers: Sequence[Contender]
    check: Callable[[Any, Mapping[str, Any]], Verdict]
    count_work: Callable[[Any], Work] | None = None


@dataclass
class PeerResult:
    """`ratio` is the peer's time over gpukm's. `reason` explains a missing or failed peer."""

    name: str
    status: Literal["timed", "missing", "failed"]
    is_comparable: bool
    seconds: float | None = None
    ratio: float | None = None
    reason: str | None = None


@dataclass
class KernelTime:
    launch_count: int
    seconds: float


@dataclass
class Measurement:
    """`ratio` is that of `fastest_peer`. Both are None if no comparable peer was timed."""

    workload: str
    seconds: float
    verdict: Verdict
    peers: list[PeerResult]
    fastest_peer: str | None = None
    ratio: float | None = None
    gb_per_second: float | None = None
    tflop_per_second: float | None = None
    kernel_times: dict[str, KernelTime] | None = None


@dataclass
class Ceiling:
    """A measured hardware rate. If `value` is None, `reason` says why it was not measured."""

    name: str
    unit: str
    value: float | None
    reason: str | None = None
