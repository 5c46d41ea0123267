"""NVRTC and cuobjdump, from their wheels. Neither needs a GPU."""

import ctypes
import importlib
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

import gpukm.backends.cuda
from gpukm.backends.cuda.programs import COMPILER_OPTIONS, Program
from tests.emulator.build import cached_file

ARCHITECTURES = (75, 80, 89, 90, 100, 120)
INSTRUCTION_BYTES = 16
# What cupy.RawModule appends to a caller's options, before its own -arch.
CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")


def programs():
    """Every Program declared at the top level of a module of the CUDA backend."""
    package = gpukm.backends.cuda
    names = [m.name for m in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    modules = [importlib.import_module(name) for name in names if not name.endswith(".device")]
    found = [value for m in modules for value in vars(m).values() if isinstance(value, Program)]
    return list(dict.fromkeys(found))


def every_variant():
    return [
        pytest.param(program, variant, id=program.label(variant))
        for program in programs()
        for variant in program.variants
    ]


@cache
def toolkit():
    """The folder that NVIDIA's wheels share."""
    spec = find_spec("nvidia")
    for folder in spec.submodule_search_locations if spec else []:
        if (Path(folder) / "cu13").is_dir():
            return Path(folder) / "cu13"
    pytest.skip("NVIDIA's CUDA 13 wheels are not installed.")


@cache
def load_nvrtc(release):
    """The "latest" NVRTC, or release "13.0", which .ci/run installs beside it."""
    root = toolkit() if release == "latest" else Path(sys.prefix, f"nvrtc-{release}/nvidia/cu13")
    if not (root / "lib/libnvrtc.so.13").exists():
        pytest.skip(f"NVRTC is not installed in {root}.")
    for builtins in (root / "lib").glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(builtins)
    return ctypes.CDLL(root / "lib/libnvrtc.so.13")


def _read_output(nvrtc, program, name):
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
    output = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{name}")(program, output)
    return output.raw


def compile_cubin(source, architecture, options=COMPILER_OPTIONS, release="latest"):
    """The path of the machine code, and ptxas's report."""
    nvrtc, version = load_nvrtc(release), (ctypes.c_int(), ctypes.c_int())
    nvrtc.nvrtcVersion(*map(ctypes.byref, version))
    options = [*options, *CUPY_OPTIONS, f"-arch=sm_{architecture}"]
    options += ["--ptxas-options=-v", "--no-cache"]

    def make(path):
        program = ctypes.c_void_p()
        nvrtc.nvrtcCreateProgram(
            ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None
        )
        arguments = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        status = nvrtc.nvrtcCompileProgram(program, len(options), arguments)
        log = _read_output(nvrtc, program, "ProgramLog").rstrip(b"\0")
        assert status == 0, log.decode()
        path.write_bytes(log + b"\0" + _read_output(nvrtc, program, "CUBIN"))
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))

    ingredients = (source, options, [part.value for part in version])
    log, _, cubin = cached_file(".nvrtc", ingredients, make).read_bytes().partition(b"\0")
    return cached_file(".cubin", ingredients, lambda path: path.write_bytes(cubin)), log.decode()


def disassemble(cubin):
    """Each kernel's instructions, as text."""
    search = f"{toolkit() / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}"
    tool = shutil.which("cuobjdump", path=search) or pytest.skip("cuobjdump is not installed.")

    def make(path):
        environment = {**os.environ, "PATH": search}
        path.write_bytes(subprocess.check_output([tool, "-sass", cubin], env=environment))

    parts = re.split(r"Function : (\w+)", cached_file(".sass", cubin.name, make).read_text())
    return {
        name: re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", code)
        for name, code in zip(parts[1::2], parts[2::2], strict=True)
    }


def find_loops(code, pattern):
    """The bodies of the loops, found by their backward branches, that match `pattern` somewhere."""
    loops = []
    # After the last exit come slow paths, which branch back without forming loops.
    last_exit = max(index for index, instruction in enumerate(code) if "EXIT" in instruction)
    for index, instruction in enumerate(code[:last_exit]):
        branch = re.search(r"\bBRA\b.*0x([0-9a-f]+)$", instruction)
        if branch and (start := int(branch[1], 16) // INSTRUCTION_BYTES) < index:
            loops.append(code[start : index + 1])
    return [loop for loop in loops if any(re.search(pattern, line) for line in loop)]
