"""The commands' arguments. Each is named as the parameter that it is passed to."""

import argparse
import csv
import json
import re
import shlex
from typing import Any, NoReturn

import gpukm
from gpukm.analysis.options import suggest_option

_BACKENDS = ["auto", "cuda", "cpu", "numpy"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Reject an unknown flag in the command's own parser, which knows the alternatives."""
        namespace, unknown_arguments = super().parse_known_args(args, namespace)
        known_names = [_to_option_name(flag) for flag in self._option_string_actions]
        for flag in (argument for argument in unknown_arguments if argument.startswith("--")):
            if suggestion := suggest_option(_to_option_name(flag), known_names):
                self.error(
                    f"unrecognized option {flag}. Did you mean {in_flags(f'`{suggestion}`')}?"
                )
        return namespace, unknown_arguments


def _to_option_name(flag: str) -> str:
    return flag.partition("=")[0].lstrip("-").replace("-", "_")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gpukm", description="Fast, exact clustering on GPUs and CPUs.")
    parser.add_argument("--version", action="version", version=f"gpukm {gpukm.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )

    cluster = command("cluster", "Cluster a table, compare numbers of clusters and describe them.")
    _add_clustering(cluster)
    _add_reading(cluster)
    _add_running(cluster)
    assign = command("assign", "Put the rows of a table into a saved model's clusters.")
    assign.add_argument("model", metavar="MODEL", help="a file from gpukm cluster --model")
    assign.add_argument("file", metavar="FILE", help="a table with the model's columns")
    _add_writing(assign.add_argument, required=True)
    _add_reading(assign)
    _add_running(assign)
    command("info", "Show versions, and which backends work here.")
    demo = command("demo", "Cluster the pixels of two photographs with three estimators.")
    demo.add_argument("--backend", choices=_BACKENDS, help="default: auto")
    _add_benchmarking(command("bench", "Time and check each method beside the installed peers."))
    return parser


def in_flags(message: str) -> str:
    """Messages name a parameter as `skip_rows=1`; here it is --skip-rows 1."""

    def flag(match: re.Match[str]) -> str:
        value = {"True": "yes", "False": "no"}.get(match[2], match[2])
        return f"--{match[1].replace('_', '-')}" + (f" {shlex.quote(value)}" if value else "")

    return re.sub(r"`([a-z_]+)(?:='?([^`']+)'?)?`", flag, message)


def _add_writing(add: Any, *, required: bool) -> None:
    summary = "write the table with its clusters, as .csv, .tsv, .parquet or .xlsx"
    add("--out", metavar="FILE", required=required, help=summary)
    summary = "whether text like =1+1 gets an apostrophe in a .csv or .tsv; default: yes"
    add("--escape", type=_yes_or_no, metavar="yes|no", help=summary)


def _add_clustering(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="CSV, TSV, Parquet, .xlsx or .npy")
    add("--k", "-k", type=_k_values, help="a number of clusters, 2:8 (the default) or 4,8,16")
    add(
        "--method",
        help="kmeans (the default), minibatch, mixture, bisecting, som, ward, centroid, single, "
        "average or complete",
    )
    add("--seed", type=int, help="default: 0")
    add(
        "--set",
        dest="settings",
        type=_setting,
        action="append",
        metavar="NAME=VALUE",
        help="a parameter of the method, such as n_init=10, covariance_type=diag or grid=[4,5]",
    )
    add = parser.add_argument_group("output").add_argument
    _add_writing(add, required=False)
    add("--model", metavar="FILE", help="save the result, for gpukm assign")
    summary = "whether the model stores input rows, which some linkages need to assign; default: no"
    add("--include-rows", type=_yes_or_no, metavar="yes|no", help=summary)
    add("--report", metavar="FILE", help="write a self-contained HTML report")
    add("--json", dest="as_json", action="store_true", help="print one JSON object")
    add = parser.add_argument_group("columns").add_argument
    names: dict[str, Any] = {"type": _names, "action": "extend", "metavar": "A,B"}
    add("--columns", **names, help="default: the numeric ones that look like measurements")
    add("--exclude", **names, help="leave these out")
    add("--nominal", **names, help="also use these, as unordered levels")
    add(
        "--ordinal",
        type=_order,
        action="append",
        metavar="A=LOW,MID,HIGH",
        help="also use this one, with its levels in this order",
    )
    add("--weights", metavar="A", help="the column of relative weights, such as revenue")
    add("--counts", metavar="A", help="the column that says how often each row was observed")
    add("--scale", choices=["standard", "minmax", "robust", "none"], help="default: standard")
    add("--missing", choices=["drop", "impute"], help="default: drop incomplete rows")


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading").add_argument
    add(
        "--separator",
        type=_mark,
        metavar="MARK",
        help="default: comma, semicolon, tab, bar or blanks",
    )
    add("--encoding", metavar="NAME", help="default: utf-8")
    add("--decimal", metavar="MARK", help="default: a point, unless only a comma fits")
    add("--thousands", type=_mark, metavar="MARK", help="default: none")
    add("--na-values", type=_names, action="extend", metavar="A,B", help="more missing marks")
    add("--skip-lines", type=int, metavar="N", help="lines above the header, such as a title")
    add("--skip-rows", type=int, metavar="N", help="rows below the header, such as units")
    add("--header", type=_yes_or_no, metavar="yes|no", help="whether the first row has names")
    add("--quoting", type=_yes_or_no, metavar="yes|no", help="whether quotes can enclose cells")
    add("--sheet", metavar="NAME", help="default: the first")


def _add_running(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running").add_argument
    add("--backend", choices=_BACKENDS, help="default: auto")
    add("--memory-limit", metavar="SIZE", help="such as 2GB; larger data streams from disk")


def _add_benchmarking(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    summary = "repeat it for several; default: each available backend"
    add("--backend", dest="backends", choices=_BACKENDS[1:], action="append", help=summary)
    add("--rounds", type=parse_positive_int, metavar="N", help="timed calls of each; default: 3")
    add("--profile", action="store_true", help="add the time of each CUDA kernel")
    add("--tiny", action="store_true", help="use tiny inputs, to check answers but not speed")
    add("--json", dest="as_json", action="store_true", help="print one JSON object")


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def _k_values(text: str) -> range | list[int]:
    span = re.fullmatch(r"(\d+)(?::|-|\.\.)(\d+)", text)
    if span and int(span[1]) <= int(span[2]):
        return range(int(span[1]), int(span[2]) + 1)
    if re.fullmatch(r"\d+(,\d+)*", text):
        return [int(count) for count in text.split(",")]
    raise argparse.ArgumentTypeError(f"expected 3, 2:8 or 4,8,16, not {text!r}")


def _names(text: str) -> list[str]:
    return next(csv.reader([text], skipinitialspace=True))


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected a name, = and a value, not {text!r}")
    return name, value


def _order(text: str) -> tuple[str, list[str]]:
    name, levels = _pair(text)
    return name, _names(levels)


def _setting(text: str) -> tuple[str, Any]:
    name, value = _pair(text)
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _mark(text: str) -> str:
    return {"tab": "\t", r"\t": "\t", "space": " "}.get(text, text)


def _yes_or_no(text: str) -> bool:
    if text not in ("yes", "no"):
        raise argparse.ArgumentTypeError(f"expected yes or no, not {text!r}")
    return text == "yes"
