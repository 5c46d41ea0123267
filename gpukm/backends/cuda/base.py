"""What every family of CUDA primitives stands on: a device, and kernels proven on it."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gpukm.backends.cuda.buffers import Buffer, Device
from gpukm.backends.cuda.launch import Kernels, ceil_div
from gpukm.backends.cuda.programs import Program, Variant
from gpukm.backends.reference import ReferenceBackend
from gpukm.protocols import BackendUnavailableError

logger = logging.getLogger(__name__)

_BLOCKS_PER_MULTIPROCESSOR = 16

Build = tuple[Program, int]  # With the index of a variant.


class KernelCheckError(BackendUnavailableError):
    """A kernel that has no substitute failed its check on this device."""


def _compare(found: Sequence[Any], expected: Sequence[Any], variant: Variant) -> None:
    """Integers must be equal; floats close, relative to the largest in their array."""
    dtypes = {np.dtype(value) for value in variant.values() if not isinstance(value, int)}
    single = dtypes != {np.dtype(np.float64)}
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        if ours.shape != theirs.shape:
            raise ValueError(f"result {index} has shape {ours.shape}, not {theirs.shape}")
        if theirs.dtype.kind == "f":
            tolerance = 1e-4 if single or theirs.dtype != np.float64 else 1e-9
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            agree = np.isclose(ours, theirs, rtol=0, atol=tolerance * scale)
        else:
            agree = ours == theirs
        if not agree.all():
            raise ValueError(
                f"result {index} differs from the reference in {(~agree).sum()} places"
            )


class CudaBase:
    name = "cuda"

    def __init__(self, device: Device) -> None:
        self.device = device
        self._lock = threading.RLock()
        self._proven: dict[Build, Kernels] = {}
        self._on_trial: dict[Build, Kernels] = {}
        self._failures: dict[Build, str] = {}

    def grid(self, count: int, per_block: int) -> int:
        """Blocks for a kernel that strides over `count` items: enough to fill the device."""
        return min(
            ceil_div(count, per_block),
            _BLOCKS_PER_MULTIPROCESSOR * self.device.limits.multiprocessors,
        )

    @cached_property
    def reduction_buffers(self) -> dict[str, Buffer]:
        """Scratch for kernels/grid_sum.cuh, with two partial sums for each block of a `grid`.

        One set serves all kernels, because they share a stream and leave the counters at 0.
        """
        max_block_count = _BLOCKS_PER_MULTIPROCESSOR * self.device.limits.multiprocessors
        counters = self.device.zeros(8, np.uint32)
        return {
            "partial_sums": self.device.empty(2 * max_block_count, np.uint64),
            "finished_block_count": counters[:1],
            "accumulators": counters[1:],
        }

    def kernels(self, program: Program, **macros: Any) -> Kernels:
        """A variant's kernels, compiled and checked against the reference at first use."""
        if macros not in program.variants:
            raise LookupError(f"{program.label(macros)} is not a declared variant.")
        build = (program, program.variants.index(macros))
        if build in self._proven:
            return self._proven[build]
        with self._lock:
            if build in self._on_trial:  # Only the thread that holds the lock sees it.
                return self._on_trial[build]
            if build not in self._proven and build not in self._failures:
                self._prove(build)
            if build in self._failures:
                raise KernelCheckError(f"{self._failures[build]} (backend='cpu' needs no kernels.)")
            return self._proven[build]

    def usable(self, program: Program, **macros: Any) -> bool:
        """Whether a variant that has a substitute can run here."""
        try:
            self.kernels(program, **macros)
        except KernelCheckError:
            return False
        return True

    def _prove(self, build: Build) -> None:
        program, index = build
        variant = program.variants[index]
        try:
            kernels = self._on_trial[build] = Kernels(self.device, program.source(variant))
            found = program.probe(self, variant)
            if not kernels.bound_names:
                raise ValueError("its probe launched none of its kernels")
            _compare(found, program.probe(ReferenceBackend(), variant), variant)
        except MemoryError:
            raise
        except Exception as error:
            message = (
                f"The kernels {program.label(variant)} failed their check on "
                f"{self.device.limits.name} and will not be used: {error}"
            )
            self._failures[build] = message
            logger.info(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        else:
            self._proven[build] = kernels
        finally:
            self._on_trial.pop(build, None)
