"""Builds the runtime and kernels into shared libraries, cached on disk by content."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from gpukm.backends.cuda.programs import KERNEL_PATTERN, without_comments

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("GPUKM_TEST_CACHE", HERE.parents[1] / ".pytest_cache" / "kernels"))

COMMON = ["g++", "-std=c++17", "-fPIC", "-fno-strict-aliasing", "-fno-exceptions", f"-I{HERE}"]
RUNTIME_FLAGS = ["-O2", "-fcf-protection=none"]
# The sanitizers are named at compile time only, so their hooks resolve to the runtime's.
KERNEL_FLAGS = [
    *["-include", "shim.h", "-O1", "-g1", "-fno-tree-sra", "-ffp-contract=off", "-fno-math-errno"],
    "-fsanitize=thread,alignment,bounds,signed-integer-overflow,shift-exponent",
    "-fsanitize=integer-divide-by-zero",
    *["--param", "tsan-instrument-func-entry-exit=0"],
    *["-fno-extern-tls-init", "-fno-gnu-unique", "-fno-plt", "-Werror=return-type"],
]


def missing_toolchain():
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return "The emulator needs Linux on x86-64 or aarch64."
    return None if shutil.which("g++") else "The emulator needs g++."


def cached_file(suffix, ingredients, make):
    """The file that `make(path)` writes. Concurrent processes each publish a whole file."""
    target = CACHE / (hashlib.sha256(repr(ingredients).encode()).hexdigest()[:24] + suffix)
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            make(Path(folder) / target.name)
            os.replace(Path(folder) / target.name, target)
    return target


def run(*command, text=None):
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stderr}")
    return result.stdout


@cache
def _headers():
    return [platform.machine(), *(path.read_text() for path in sorted(HERE.glob("*.h")))]


def _library(source, flags, link):
    def make(path):
        run(*COMMON, *flags, "-xc++", "-c", "-", "-o", f"{path}.o", text=source)
        run("g++", "-shared", "-Wl,-Bsymbolic,--no-undefined", f"{path}.o", *link, "-o", path)

    return cached_file(".so", (source, flags, link, _headers()), make)


@cache
def runtime():
    source = (HERE / "runtime.cpp").read_text()
    return ctypes.CDLL(_library(source, RUNTIME_FLAGS, ["-ldl"]))


def kernel_library(source):
    exports = "".join(
        f"EMU_EXPORT({kernel['name']}, {kernel['bounds'] or ''})\n"
        for kernel in KERNEL_PATTERN.finditer(without_comments(source))
    )
    return ctypes.CDLL(_library(source + "\n" + exports, KERNEL_FLAGS, [runtime()._name]))
