"""Kernel files, their variants, and the source and signatures that follow from them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Variant = Mapping[str, Any]

FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
COMPILER_OPTIONS = ("--std=c++17",)

_C_TYPES = {
    "bool": np.dtype(np.bool_),
    "u8": np.dtype(np.uint8),
    "unsigned char": np.dtype(np.uint8),
    "short": np.dtype(np.int16),
    "unsigned short": np.dtype(np.uint16),
    "int": np.dtype(np.int32),
    "unsigned": np.dtype(np.uint32),
    "unsigned int": np.dtype(np.uint32),
    "i64": np.dtype(np.int64),
    "long long": np.dtype(np.int64),
    "u64": np.dtype(np.uint64),
    "unsigned long long": np.dtype(np.uint64),
    "half": np.dtype(np.float16),
    "float": np.dtype(np.float32),
    "double": np.dtype(np.float64),
}
_C_NAMES = {dtype: name for name, dtype in _C_TYPES.items()}

_INCLUDE = re.compile(r'#include "(.+)"')
KERNEL_PATTERN = re.compile(
    r'extern "C" __global__ void\s+(?:__launch_bounds__\((?P<bounds>[^{};]*?)\)\s+)?'
    r"(?P<name>\w+)\s*\((?P<parameters>[^()]*)\)\s*\{"
)


def variants(**choices: Iterable[Any]) -> list[Variant]:
    """Every combination of the macros' values."""
    return [
        dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())
    ]


@dataclass(frozen=True, eq=False)
class Program:
    """A kernel file with all the ways it is compiled. Declare it at a module's top level.

    Attributes
    ----------
    file : the name of a file in kernels/.
    variants : the macros of each build, as dtypes or integers.
    probe : given any backend and a variant, runs primitives on a small input so that the CUDA
        backend launches this variant, and returns the results as host values. Before a variant's
        first use, they must match the reference backend's.
    instructions : for each kernel named, opcodes that its machine code must contain.
    """

    file: str
    variants: Sequence[Variant]
    probe: Callable[[Any, Variant], Sequence[Any]]
    instructions: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def label(self, variant: Variant) -> str:
        macros = ",".join(f"{name}={_spell(value)}" for name, value in variant.items())
        return f"{self.file}({macros})"

    def source(self, variant: Variant) -> str:
        """One text with its headers pasted in, because CuPy's cache ignores included files."""
        macros = "".join(f"#define {name} {_spell(value)}\n" for name, value in variant.items())
        return macros + _paste(self.file, set())


def _spell(value: Any) -> str:
    return str(int(value)) if isinstance(value, int | np.integer) else _C_NAMES[np.dtype(value)]


@cache
def kernel_directory() -> Path:
    package = Path(str(files("gpukm")))
    return package / "kernels" if (package / "kernels").is_dir() else package.parent / "kernels"


def _paste(file: str, pasted: set[str]) -> str:
    if file in pasted:
        return ""
    pasted.add(file)
    path = kernel_directory() / file
    lines = [f'#line 1 "{path.name}"']
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        if include := _INCLUDE.match(line):
            lines += [_paste(include[1], pasted), f'#line {number + 1} "{path.name}"']
        else:
            lines.append(line)
    return "\n".join(lines) + "\n"


class Parameter(NamedTuple):
    name: str
    dtype: np.dtype | None  # None for a pointer to void.
    is_pointer: bool


def without_comments(source: str) -> str:
    return re.sub(r"//[^\n]*|/\*.*?\*/", "", source, flags=re.DOTALL)


def signatures(source: str) -> dict[str, list[Parameter]]:
    """Each kernel's parameters. Their types are numbers, or macros and aliases of them."""
    source = without_comments(source)
    types: dict[str, np.dtype | None] = {**_C_TYPES, "void": None}
    for alias in re.finditer(
        r"^(?:#define (\w+) |using (\w+) = )([\w ]+);?$", source, re.MULTILINE
    ):
        if alias[3] in types:
            types[alias[1] or alias[2]] = types[alias[3]]

    def parse(text: str) -> Parameter:
        *words, name = re.sub(r"\b(const|__restrict__)\b|\*", " ", text).split()
        if " ".join(words) not in types:
            raise TypeError(f"Unknown type in the kernel parameter '{text.strip()}'.")
        return Parameter(name, types[" ".join(words)], "*" in text)

    return {
        kernel["name"]: [parse(text) for text in kernel["parameters"].split(",")]
        for kernel in KERNEL_PATTERN.finditer(source)
    }
