"""The results of one benchmark session: printed and saved as they arrive, summarized at the end."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from gpukm.benchmark.formatting import format_json, format_measurement, format_metrics
from gpukm.benchmark.records import Measurement


@dataclass
class Result:
    """A measurement under the heading `group`. `target` is the lowest ratio that we aim for."""

    group: str
    measurement: Measurement
    target: float | None = None


@dataclass
class ResultLog:
    """`path`, if set, gets one line of JSON per result, so an interrupted session loses nothing."""

    path: Path | None = None
    results: dict[str, list[Result]] = field(default_factory=lambda: defaultdict(list))
    reports: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add_result(self, result: Result) -> None:
        self.results[result.group].append(result)
        print(f"\n{result.group}: {format_measurement(result.measurement)}", flush=True)
        if self.path is not None:
            with self.path.open("a", encoding="utf-8") as file:
                print(format_json(result), file=file)

    def format_summary(self) -> str:
        lines = []
        for heading, report_lines in self.reports.items():
            lines += ["", heading, *(f"  {line}" for line in report_lines)]
        for group, results in self.results.items():
            lines += ["", group, *_format_table(results)]
        return "\n".join(lines)


def _format_table(results: list[Result]) -> list[str]:
    header = f"  {'workload':<34}{'gpukm ms':>11}{'peer ms':>11}{'ratio':>9}  {'target':<13}"
    lines = [f"{header}fastest peer"]
    lines += map(_format_row, sorted(results, key=lambda result: result.measurement.ratio or 0))
    measurements = [result.measurement for result in results]
    if ratios := [measurement.ratio for measurement in measurements if measurement.ratio]:
        label = f"geometric mean of {len(ratios)} of {len(results)}"
        lines.append(f"  {label:<56}{statistics.geometric_mean(ratios):>8.2f}x")
    peers = [peer for measurement in measurements for peer in measurement.peers]
    for status in ("missing", "failed"):
        if names := sorted({peer.name for peer in peers if peer.status == status}):
            lines.append(f"  {status} peers: {', '.join(names)}")
    return lines


def _format_row(result: Result) -> str:
    measurement = result.measurement
    milliseconds = 1000 * measurement.seconds
    row = f"  {measurement.workload:<34}{milliseconds:>11.2f}"
    if measurement.ratio is None or measurement.fastest_peer is None:
        return f"{row}  no peer"
    target = f"{result.target:g}x" if result.target else ""
    if measurement.ratio < (result.target or 0):
        target += " MISSED"
    details = [
        measurement.fastest_peer,
        *format_metrics(measurement.verdict, measurement.fastest_peer),
        *(
            f"{peer.name} {1000 * peer.seconds:.2f} ms"
            for peer in measurement.peers
            if peer.seconds and not peer.is_comparable
        ),
        measurement.verdict.note,
        "CHECK FAILED" if measurement.verdict.problems else "",
    ]
    row += f"{milliseconds * measurement.ratio:>11.2f}{measurement.ratio:>8.2f}x  {target:<13}"
    return row + "; ".join(filter(None, details))
