"""Every variant of every kernel, through NVIDIA's compiler."""

import re

import pytest

from gpukm.backends.cuda.kmeans.programs import FUSED
from gpukm.backends.cuda.kmeans.strategies import FusedAssigner
from gpukm.backends.cuda.programs import (
    kernel_directory,
    signatures,
    without_comments,
)
from tests.cuda.compiler import ARCHITECTURES, compile_cubin, disassemble, every_variant, programs
from tests.emulator.test_emulator import SAMPLES

# By NVRTC release. The other combinations are slow tests.
QUICK_ARCHITECTURES = {"latest": (75, 90, 120), "13.0": (80, 90)}


def spilled_bytes(report):
    pattern = r"properties for (\w+)\n.*?(\d+) bytes spill stores"
    return {name: int(count) for name, count in re.findall(pattern, report)}


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("program", "variant", "release", "architecture"),
    [
        pytest.param(
            *case.values,
            release,
            architecture,
            id=f"{case.id}-{release}-{architecture}",
            marks=[] if architecture in QUICK_ARCHITECTURES[release] else [pytest.mark.slow],
        )
        for case in every_variant()
        for release in QUICK_ARCHITECTURES
        for architecture in ARCHITECTURES
    ],
)
def test_compiles_without_warnings_or_spills(program, variant, release, architecture):
    source = program.source(variant)
    _, report = compile_cubin(source, architecture, release=release)
    assert "warning" not in report, report
    spills = spilled_bytes(report)
    assert set(spills) >= set(signatures(source))
    assert not any(spills.values()), spills


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("program", "variant"), [case for case in every_variant() if case.values[0].instructions]
)
def test_has_the_intended_instructions(program, variant):
    code = disassemble(compile_cubin(program.source(variant), 90)[0])
    for kernel, opcodes in program.instructions.items():
        for opcode in opcodes:
            assert any(re.search(opcode, line) for line in code[kernel]), f"{kernel}: no {opcode}"


@pytest.mark.toolchain
@pytest.mark.parametrize("variant", FUSED.variants, ids=FUSED.label)
def test_the_fused_pass_fits_the_smallest_shared_memory(variant):
    _, report = compile_cubin(FUSED.source(variant), 75)
    assert (
        int(re.search(r"(\d+) bytes smem", report)[1]) + FusedAssigner.MAX_SHARED_BYTES <= 64 << 10
    )


@pytest.mark.toolchain
def test_ptx_wrappers_become_their_instructions():
    code = " ".join(disassemble(compile_cubin(SAMPLES, 80)[0])["product"])
    for opcode in ("HMMA.16816.F32", "LDSM.16.M88.4", "LDGSTS"):
        assert opcode in code


@pytest.mark.toolchain
def test_a_spill_is_noticed():
    source = """extern "C" __global__ void f(float* x, int n) {
      x += threadIdx.x;
      float held[64];
      #pragma unroll
      for (int i = 0; i < 64; ++i) held[i] = x[i];
      for (int j = 0; j < n; ++j) {
        #pragma unroll
        for (int i = 0; i < 64; ++i) held[i] = held[i] * x[j] + held[(i + 1) % 64];
      }
      #pragma unroll
      for (int i = 0; i < 64; ++i) x[i] = held[i];
    }"""
    assert (
        spilled_bytes(compile_cubin(source, 80, ["--std=c++17", "--maxrregcount=24"])[1])["f"] > 0
    )


def test_every_kernel_file_is_declared():
    declared = {program.file for program in programs()}
    assert declared == {path.name for path in kernel_directory().glob("*.cu")}


def test_only_one_header_is_hidden_from_the_emulator():
    for path in kernel_directory().glob("*.cu*"):
        code = without_comments(path.read_text(encoding="utf-8"))
        hidden = re.findall(r"\basm\b|__CUDA_ARCH__|extern __shared__", code)
        assert bool(hidden) == (path.name == "ptx.cuh"), path.name
