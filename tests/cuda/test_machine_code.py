"""Properties of the machine code that NVRTC 13.0 makes of the k-means kernels."""

import re

import numpy as np
import pytest

from gpukm.backends.cuda.kmeans.programs import (
    FILTER,
    FILTER_SHAPES,
    FUSED,
    REFINE,
    get_item_variant,
)
from gpukm.backends.cuda.memory import MEMORY
from gpukm.backends.cuda.programs import kernel_directory, without_comments
from tests.cuda.compiler import compile_cubin, disassemble, find_loops, programs

pytestmark = pytest.mark.toolchain

FLOAT32 = np.dtype("f4")
FLOAT64_INSTRUCTION = re.compile(r"\bD(ADD|MUL|FMA|SETP|MNMX)\b|\.F64\b|\b(F2I|I2F)\S*\.[SU]64")
STRUCT = re.compile(r"^(template <[^\n]*>\n)?struct (\w+) \{\n(.*?)^\};", re.MULTILINE | re.DOTALL)

# The kernel traps unless the last element of a 2-D array starts as a lone object does. The
# compiler folds the comparison, so the trap is in the machine code only if they differ.
INITIALIZER_CHECK = """
extern "C" __global__ void check_initializer() {
  using Checked = %s;
  Checked lone, grid[4][2];
  int expected[sizeof lone / 4], actual[sizeof lone / 4];
  memcpy(expected, &lone, sizeof lone);
  memcpy(actual, &grid[3][1], sizeof lone);
#pragma unroll
  for (int i = 0; i < sizeof lone / 4; ++i)
    if (actual[i] != expected[i]) __trap();
}
"""


def disassemble_kernel(source, kernel, architecture=80, release="13.0"):
    return disassemble(compile_cubin(source, architecture, release=release)[0])[kernel]


def is_initialized_wrongly(source, type_name, release):
    code = disassemble_kernel(
        source + INITIALIZER_CHECK % type_name, "check_initializer", 80, release
    )
    return any("TRAP" in instruction for instruction in code)


def find_member_initializers(source):
    declarations = []
    for _, _, body in STRUCT.findall(without_comments(source)):
        members = re.findall(
            r"^  (?!static|struct|using|typedef|__device__|template)(\w[^;]*);", body, re.M
        )
        declarations += [member for member in members if "=" in member or "{" in member]
    return [declaration for declaration in declarations if "operator" not in declaration]


def test_default_member_initializers_are_miscompiled_and_found():
    source = "struct Keys {\n  int best = 7;\n};\n"
    assert is_initialized_wrongly(source, "Keys", "13.0")
    assert find_member_initializers(source) == ["int best = 7"]


def test_no_kernel_struct_has_a_default_member_initializer():
    for path in kernel_directory().glob("*.cu*"):
        assert find_member_initializers(path.read_text(encoding="utf-8")) == [], path.name


@pytest.mark.parametrize("release", ["13.0", "latest"])
def test_every_default_constructor_runs_for_a_whole_2d_array(release):
    sources = {}
    for program in programs():
        source = program.source(program.variants[0])
        for template, name, body in STRUCT.findall(without_comments(source)):
            if re.search(rf"\b{name}\(\)", body):
                arguments = ", ".join(
                    "float" if "class" in parameter else "4" for parameter in template.split(",")
                )
                sources.setdefault(f"{name}<{arguments}>" if template else name, source)
    assert {"TopTwo<float>", "MinimaTracker"} <= set(sources)
    for type_name, source in sources.items():
        assert not is_initialized_wrongly(source, type_name, release), type_name


def test_the_filter_spends_few_instructions_per_product():
    """Over a block of rows with d = 128 and k = 1024."""
    shape = FILTER_SHAPES[1]
    code = disassemble_kernel(FILTER.source(shape._asdict()), "filter_candidates")
    tile_loop, row_loop = sorted(find_loops(code, "HMMA"), key=len)[:2]
    tile_count = 1024 // shape.TILE_SIZE
    instruction_count = len(row_loop) + (tile_count - 1) * len(tile_loop)
    product_count = tile_count * sum("HMMA" in instruction for instruction in tile_loop)
    assert instruction_count / product_count <= 5.5


def test_summing_32_float32_values_takes_few_instructions():
    """One trip of the loop takes 4 values per lane; its inner loop is for rare, tiny values."""
    code = disassemble_kernel(REFINE.source(get_item_variant(FLOAT32)), "refine_candidates")
    loops = sorted(find_loops(code, "RED"), key=len)
    value_loop = next(loop for loop in loops if sum("LDG" in line for line in loop) == 4 + 1)
    rare_loop = max((loop for loop in loops if set(loop) < set(value_loop)), key=len)
    assert (len(value_loop) - len(rare_loop)) / 4 <= 30


@pytest.mark.parametrize(
    ("program", "variant", "kernel", "marker"),
    [
        (MEMORY, {"ITEM": FLOAT32}, "measure_value_range", "LDG"),
        (REFINE, get_item_variant(FLOAT32), "pack_rows", "LDG"),
        (REFINE, get_item_variant(FLOAT32), "refine_candidates", "RED"),
        (FUSED, {"ITEM": FLOAT32, "WIDTH": 16}, "assign_fused", "ATOMS|RED"),
        (FUSED, {"ITEM": FLOAT32, "WIDTH": 16}, "assign_fused", "LDS.128"),
        (FILTER, FILTER_SHAPES[1]._asdict(), "filter_candidates", "HMMA"),
    ],
)
def test_per_value_loops_of_float32_variants_have_no_float64(program, variant, kernel, marker):
    """The loops that enclose the float64 rechecks are not per value, and are left out."""
    loops = find_loops(disassemble_kernel(program.source(variant), kernel), marker)
    per_value_loops = [loop for loop in loops if not any("VOTE" in line for line in loop)]
    assert per_value_loops
    for loop in per_value_loops:
        assert not [line for line in loop if FLOAT64_INSTRUCTION.search(line)]
