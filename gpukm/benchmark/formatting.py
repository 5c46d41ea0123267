"""Measurements as text and as JSON."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from gpukm.benchmark.records import GPUKM, Ceiling, Measurement, Verdict

_NAME_WIDTH = 26


def format_json(value: Any, indent: int | None = None) -> str:
    """Return `value`, which may contain records, as JSON with null for NaN and infinity."""
    text = json.dumps(value, default=dataclasses.asdict)
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=indent)


def format_ceiling(ceiling: Ceiling) -> str:
    if ceiling.value is None:
        return f"  {ceiling.name:<{_NAME_WIDTH}}not measured ({ceiling.reason})"
    return f"  {ceiling.name:<{_NAME_WIDTH}}{ceiling.value:>10.4g} {ceiling.unit}"


def format_measurement(measurement: Measurement, ceilings: Sequence[Ceiling] = ()) -> str:
    """Return a heading, then a line for each contender, problem and profiled kernel."""
    verdict = measurement.verdict
    lines = [f"{measurement.workload} ({verdict.note})" if verdict.note else measurement.workload]
    rates = {"GB/s": measurement.gb_per_second, "TFLOP/s": measurement.tflop_per_second}
    details = [_format_rate(rate, unit, ceilings) for unit, rate in rates.items() if rate]
    lines.append(_format_time(GPUKM, measurement.seconds, details + format_metrics(verdict, GPUKM)))
    for peer in measurement.peers:
        if peer.seconds is not None:
            ratio = f"{peer.ratio:.2f}x" + ("" if peer.is_comparable else " (not comparable)")
            details = [ratio, *format_metrics(verdict, peer.name)]
            lines.append(_format_time(peer.name, peer.seconds, details))
        elif peer.status == "failed":
            lines.append(f"  {peer.name:<{_NAME_WIDTH}}failed: {peer.reason}")
    if missing_names := [peer.name for peer in measurement.peers if peer.status == "missing"]:
        lines.append(f"  missing: {', '.join(missing_names)}")
    lines += [f"  CHECK FAILED: {problem}" for problem in verdict.problems]
    for name, kernel in (measurement.kernel_times or {}).items():
        lines.append(_format_time(f"  {name}", kernel.seconds, [f"launches {kernel.launch_count}"]))
    return "\n".join(lines)


def _format_time(name: str, seconds: float, details: Sequence[str]) -> str:
    return f"  {name:<{_NAME_WIDTH}}{1000 * seconds:>10.3f} ms  {', '.join(details)}"


def _format_rate(rate: float, unit: str, ceilings: Sequence[Ceiling]) -> str:
    """Return the rate, with its percentage of the highest ceiling that has the same unit."""
    values = [ceiling.value for ceiling in ceilings if ceiling.unit == unit and ceiling.value]
    return f"{rate:.4g} {unit}" + (f" ({rate / max(values):.0%})" if values else "")


def format_metrics(verdict: Verdict, contender: str) -> list[str]:
    """Return each metric that `verdict` has for `contender`, as its name and value."""
    return [
        f"{metric.replace('_', ' ')} {values[contender]:.7g}"
        for metric, values in verdict.metrics.items()
        if contender in values
    ]
