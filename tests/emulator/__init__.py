"""Runs the shipped kernels, under the shipped launch code, on the CPU."""

from functools import cache

import pytest

from gpukm.backends.cuda import CudaBackend
from tests.emulator.build import missing_toolchain
from tests.emulator.device import EmulatedArray, EmulatedDevice, KernelFault

__all__ = ["EmulatedArray", "KernelFault", "emulated_backend", "emulated_device"]


def emulated_device(**options):
    """A fresh device. Skips the calling test where the emulator cannot be built."""
    if reason := missing_toolchain():
        pytest.skip(reason)
    return EmulatedDevice(**options)


@cache
def emulated_backend(architecture=80):
    """The process's one emulated backend, so that each variant is checked once."""
    return CudaBackend(emulated_device(architecture=architecture))
