"""`gpukm cluster` and `gpukm assign`."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import gpukm
from gpukm.analysis import import_part
from gpukm.analysis.atomic import check_target, commit_together, refuse_overwriting


def cluster(
    file: str,
    *,
    out: str | None = None,
    model: str | None = None,
    report: str | None = None,
    as_json: bool = False,
    escape: bool = True,
    include_rows: bool = False,
    ordinal: Sequence[tuple[str, list[str]]] = (),
    settings: Sequence[tuple[str, Any]] = (),
    **options: Any,
) -> None:
    outputs = [path for path in (out, model, report) if path is not None]
    for path in outputs:  # before the work, which may be long
        refuse_overwriting(file, path)
    if len(set(map(check_target, outputs))) < len(outputs):
        raise ValueError("`out`, `model` and `report` must be different files.")
    if include_rows and model is None:
        raise ValueError("`include_rows` applies only with `model`.")
    if out is not None:
        import_part("tables.writing").check_suffix(out)
    verbose = sys.stderr.isatty()
    options = {"verbose": verbose, "ordinal": dict(ordinal), **dict(settings), **options}
    result = gpukm.cluster(file, **options)
    summary = json.dumps(result.to_dict()) if as_json else str(result)
    with commit_together():
        if out is not None:
            reading = import_part("tables.base").READING_OPTIONS
            given = {name: options[name] for name in reading & options.keys()}
            column_name = result.write(file, out, escape=escape, verbose=verbose, **given)
        if model is not None:
            gpukm.save(result, model, include_rows=include_rows)
        if report is not None:
            result.report(report)
    if out is not None:
        _mention_name(column_name)
    print(summary)


def assign(model: str, file: str, *, out: str, **options: Any) -> None:
    refuse_overwriting(model, out)
    result = gpukm.load(model)
    if not hasattr(result, "assign"):
        raise ValueError(f"{model} holds a {type(result).__name__}, not a result of gpukm cluster.")
    written = result.assign(file, out, verbose=sys.stderr.isatty(), **options)
    _mention_name(written["column"])
    print(f"Wrote {written['rows']:,} rows to {out}.", *written["notes"], sep="\n")


def _mention_name(name: str) -> None:
    if name != "cluster":
        print(
            f"gpukm: The table has clusters already. The new ones are in {name}.", file=sys.stderr
        )
