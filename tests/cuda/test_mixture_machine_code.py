"""Instruction counts of the mixture and distance kernels, as NVRTC 13.0 compiles them for sm_90."""

import re

import numpy as np
import pytest

from gpukm.backends.cuda.metrics import DISTANCES, PRODUCTS
from gpukm.backends.cuda.mixture_batches import E_STEP
from gpukm.backends.cuda.mixture_filter import FILTER
from gpukm.backends.cuda.mixture_fused import FUSED_STEP, STATIC_SHARED_BYTES
from gpukm.backends.cuda.moments import MOMENTS
from tests.cuda.compiler import compile_cubin, disassemble, find_loops

pytestmark = pytest.mark.toolchain


def get_instructions(program, kernel):
    """Return the instructions of a kernel's float32 variant."""
    assert set(program.variants[0].values()) == {np.dtype(np.float32)}
    cubin, _ = compile_cubin(program.source(program.variants[0]), 90, release="13.0")
    return disassemble(cubin)[kernel]


def count_opcodes(instructions, pattern):
    return sum(bool(re.match(rf"(@\S+ )?({pattern})\b", line)) for line in instructions)


def find_inner_loops(instructions, opcode, min_count):
    """Return the innermost loops that have at least `min_count` of `opcode`."""
    loops = find_loops(instructions, "BRA")
    backward_branches = {loop[-1] for loop in loops}
    inner_loops = [
        loop
        for loop in loops
        if backward_branches.isdisjoint(loop[:-1]) and count_opcodes(loop, opcode) >= min_count
    ]
    assert inner_loops
    return inner_loops


@pytest.mark.parametrize(
    ("program", "kernel", "min_count"),
    [
        (E_STEP, "score_listed_full", 64),
        (E_STEP, "score_all_full", 200),
        (E_STEP, "score_all_diagonal", 64),
        (MOMENTS, "accumulate_outer_products", 64),
        (FUSED_STEP, "accumulate_narrow_rows", 33),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_em_loops_are_mostly_float32_arithmetic(program, kernel, min_count):
    """A direct difference takes an FADD, and a diagonal's scale an FMUL, beside each FFMA."""
    loops = find_inner_loops(get_instructions(program, kernel), "FFMA", min_count)
    for loop in loops:
        assert count_opcodes(loop, "FFMA|FADD|FMUL") >= 0.7 * len(loop)
        assert count_opcodes(loop, "DFMA|DADD|DMUL") == 0


@pytest.mark.parametrize(
    ("program", "kernel", "max_ratio"),
    [
        (FILTER, "filter_triangles", 2.5),
        (FILTER, "filter_vectors", 2.5),
        (PRODUCTS, "fill_matrix_by_products", 5),
        (PRODUCTS, "sum_pieces_by_products", 5),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensor_loops_have_few_instructions_per_product(program, kernel, max_ratio):
    for loop in find_inner_loops(get_instructions(program, kernel), "HMMA", 16):
        assert len(loop) <= max_ratio * count_opcodes(loop, "HMMA")


@pytest.mark.parametrize(
    ("program", "kernel", "distance_count"),
    [(DISTANCES, "fill_matrix_directly", 16), (PRODUCTS, "fill_matrix_by_products", 64)],
    ids=["direct", "products"],
)
def test_distance_epilogue_has_at_most_four_branches(program, kernel, distance_count):
    """From a thread's first square root until it has stored a tile's distances."""
    instructions = get_instructions(program, kernel)
    start = next(index for index, line in enumerate(instructions) if "MUFU.RSQ" in line)
    stored_count, end = 0, start
    while stored_count < distance_count:
        if count_opcodes([instructions[end]], "STG|ST"):
            stored_count += 4 if ".128" in instructions[end] else 1
        end += 1
    assert count_opcodes(instructions[start:end], "MUFU.RSQ") == distance_count
    assert count_opcodes(instructions[start:end], "BRA|CALL") <= 4


@pytest.mark.parametrize("variant", FUSED_STEP.variants, ids=FUSED_STEP.label)
def test_fused_step_leaves_the_shared_memory_that_its_launch_counts_on(variant):
    _, report = compile_cubin(FUSED_STEP.source(variant), 75)
    pattern = r"properties for accumulate_narrow_rows\n.*\n.*?(\d+) bytes smem"
    assert int(re.search(pattern, report)[1]) <= STATIC_SHARED_BYTES
