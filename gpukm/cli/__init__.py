"""The `gpukm` command. Nothing heavy is imported until the arguments have been read."""

import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from gpukm.cli.arguments import in_flags, make_parser

_OBJECTS_BETWEEN_COLLECTIONS = 500_000
_MODULES = {
    "cluster": "tables",
    "assign": "tables",
    "info": "machine",
    "demo": "machine",
    "bench": "benchmark",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(make_parser().parse_args(argv))
    command = arguments.pop("command")
    if argv is None:  # this process is ours
        _tune_process()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            getattr(import_module(f"gpukm.cli.{_MODULES[command]}"), command)(**arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        _say("error", "Interrupted.")
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if os.environ.get("GPUKM_TRACEBACK"):
            raise
        is_worded = isinstance(error, ValueError | OSError | ImportError | RuntimeError)
        _say("error", error if is_worded else f"{type(error).__name__}: {error}")
        return 1
    return 0


def _tune_process() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that drafts are removed
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Imports make objects that live to the end. Scanning them is a fifth of a short run.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def _say(level: str, message: object) -> None:
    line = " ".join(in_flags(str(message)).split())
    print(f"gpukm: {level}: {''.join(filter(str.isprintable, line))}", file=sys.stderr)
