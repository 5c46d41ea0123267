"""CuTe, NVIDIA's own description of tensor cores, checks the emulator and the PTX wrappers."""

import subprocess
from importlib.metadata import PackageNotFoundError, distribution

import pytest

from gpukm.backends.cuda.programs import COMPILER_OPTIONS, kernel_directory
from tests.cuda.compiler import compile_cubin, disassemble, toolkit
from tests.emulator import build

pytestmark = pytest.mark.toolchain

LAYOUTS = """
#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include "tensor.h"

int main() {
  using Multiply = cute::MMA_Traits<cute::SM80_16x8x16_F32F16F16F32_TN>;
  using Load = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 8; ++i) {
      const Place a = place_a(lane, i), b = place_b(lane, i % 4), c = place_c(lane, i % 4);
      const Place loaded = place_loaded(lane, i);
      // CuTe's operands are column-major, with B as (n, k), and its copies count bits.
      printf("%d %d\\n", a.row + 16 * a.column, int(Multiply::ALayout()(lane, i)));
      printf("%d %d\\n", b.column + 8 * b.row, int(Multiply::BLayout()(lane, i % 4)));
      printf("%d %d\\n", c.row + 16 * c.column, int(Multiply::CLayout()(lane, i % 4)));
      printf("%d %d\\n", int(Load::SrcLayout()(loaded.row, 16 * loaded.column)),
             int(Load::DstLayout()(lane, 16 * i)));
    }
}
"""

PROBE = """
extern "C" __global__ void probe(const uint4* in, float4* out) {
  __shared__ uint4 tile[32];
  tile[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  const uint4 b = in[32 + threadIdx.x];
  const float4 start = out[threadIdx.x];
  float c[4] = {start.x, start.y, start.z, start.w};
  unsigned a[4];
  %s
  out[threadIdx.x] = make_float4(c[0], c[1], c[2], c[3]);
}
"""
OURS = "load_matrices(a, tile + threadIdx.x); multiply_16x8x16(c, a, b.x, b.y);"
CUTE_HEADERS = "#include <cute/arch/copy_sm75.hpp>\n#include <cute/arch/mma_sm80.hpp>\n"
CUTE = """
  cute::SM75_U32x4_LDSM_N::copy(reinterpret_cast<cute::uint128_t&>(tile[threadIdx.x]),
                                a[0], a[1], a[2], a[3]);
  cute::SM80_16x8x16_F32F16F16F32_TN::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b.x, b.y,
                                          c[0], c[1], c[2], c[3]);
"""


@pytest.fixture(scope="module")
def includes():
    try:
        cutlass = distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    except PackageNotFoundError:
        pytest.skip("Needs `pip install --no-deps nvidia-cutlass`.")
    return [f"-I{path}" for path in (cutlass, toolkit() / "include", toolkit() / "include/cccl")]


def test_the_emulator_lays_out_fragments_as_cute_does(includes):
    if reason := build.missing_toolchain():
        pytest.skip(reason)

    def make(path):
        build.run(*build.COMMON, *includes, "-xc++", "-", "-o", path, text=LAYOUTS)

    program = build.cached_file(".bin", (LAYOUTS, (build.HERE / "tensor.h").read_text()), make)
    pairs = [line.split() for line in subprocess.check_output(program, text=True).splitlines()]
    assert len(pairs) == 32 * 8 * 4
    assert [ours for ours, _ in pairs] == [theirs for _, theirs in pairs]


def test_the_wrappers_compile_to_the_same_code_as_cutes(includes):
    def code(source):
        return disassemble(compile_cubin(source, 80, [*COMPILER_OPTIONS, *includes])[0])["probe"]

    wrappers = (kernel_directory() / "ptx.cuh").read_text()
    assert code(wrappers + PROBE % OURS) == code(CUTE_HEADERS + PROBE % CUTE)
    assert code(wrappers + PROBE % OURS.replace("b.x, b.y", "b.y, b.x")) != code(
        wrappers + PROBE % OURS
    )
