"""The M step and momentum on CUDA. See kernels/mixture_update.cu.

No method here waits for the device, except those that return host arrays or validate input. A
model whose arrays are on the host, because they do not fit on the device, takes the NumPy forms.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpukm.backends.cuda.buffers import Buffer, Limits
from gpukm.backends.cuda.launch import WARP, ceil_div
from gpukm.backends.cuda.memory import CudaMemory
from gpukm.backends.cuda.programs import Program, Variant, variants
from gpukm.backends.mixture_update import HostMixtureUpdate, compute_log_background
from gpukm.linalg import JITTERS, MAX_ASYMMETRY
from gpukm.protocols import Array
from gpukm.protocols.mixture import MIN_WEIGHT, Floor, Gaussians, Mixture, Moments

# As in kernels/mixture_update.cu.
_THREADS, _FACTOR_THREADS, _MOMENTA_THREADS = 256, 384, 1024
# Covariances and whiteners of the previous, the current and the next model, extrapolated and cast
# whiteners, and two scatters.
_MODEL_COPIES = 10
_MAX_NARROW_FACTOR_COLUMNS = 64  # Narrower matrices cannot occupy more than _THREADS threads.


def _probe(backend: Any, variant: Variant) -> list[Any]:
    k, d, rng, results = 2, 18, np.random.default_rng(0), []
    rows = rng.normal(size=(k, 3 * d, d))
    products = rows.mT @ rows
    for scatter in (products, products.diagonal(axis1=1, axis2=2).copy()):
        covariances, whiteners = backend.invert_precisions(scatter / (3 * d), 1 << 20)
        previous = Mixture(np.array([0.4, 0.6]), rows[:, 0], covariances, whiteners)
        moments = Moments(np.full(k, 3.0 * d), rows.sum(axis=1), backend.upload(scatter))
        floor = Floor(np.full(d, 0.01), 1e-3)
        model = backend.update_mixture(previous, moments, np.zeros((k, d)), floor, np.full(k, 500))
        model = backend.extrapolate_mixture(
            previous, model._replace(weights=np.ones(k) / k), 0.5, 1
        )
        results += backend.compute_gaussians(model, np.dtype(np.float64), -3.0)[:4]
        results += backend.export_covariances(model, np.dtype(np.float64))
    return list(map(backend.download, results))


M_STEP = Program("mixture_update.cu", variants(), _probe)


def describe_shape(whitener_shape: tuple[int, ...], k: int, d: int) -> dict[str, Any]:
    """Return the kernel arguments that describe a model's shape."""
    return {
        "k": k,
        "d": d,
        "is_full": len(whitener_shape) == 3,
        "is_tied": whitener_shape[0] < k,
        "is_spherical": whitener_shape[1] < d,
    }


def fits_on_device(shape: tuple[int, ...], limits: Limits, scratch_bytes: int) -> bool:
    """Return whether the M step for covariances of `shape` can run on the device.

    Its arrays must fit in `scratch_bytes`, and one multiprocessor must factor a matrix in the time
    allowed for a launch.
    """
    if _MODEL_COPIES * 8 * math.prod(shape) > scratch_bytes:
        return False
    return len(shape) < 3 or _count_matrices_per_launch(shape[1], limits) > 0


def _count_matrices_per_launch(d: int, limits: Limits) -> int:
    # A factorization takes 2 d³ / 3 operations, and the products at most 2 d³.
    block_flops = limits.get_launch_flops(np.float64) // limits.multiprocessors
    return block_flops // (2 * d**3) * limits.multiprocessors


def _is_on_device(array: Array) -> bool:
    return isinstance(array, Buffer)


class CudaMixtureUpdate(HostMixtureUpdate, CudaMemory):
    def compute_gaussians(self, model: Mixture, dtype: np.dtype, log_cutoff: float) -> Gaussians:
        if not _is_on_device(model.whiteners):
            return super().compute_gaussians(self._download_mixture(model), dtype, log_cutoff)
        k, d = model.means.shape
        values = self.device.empty(k * (d + 2), np.float64)
        log_scales, log_cutoffs, means = values[:k], values[k : 2 * k], values[2 * k :].view((k, d))
        self.kernels(M_STEP).launch(
            "compute_gaussians", ceil_div(k * WARP, _THREADS), _THREADS,
            self.upload(model.weights), self.upload(model.means), model.whiteners,
            *describe_shape(model.whiteners.shape, k, d).values(), dtype == np.float32,
            MIN_WEIGHT, log_cutoff, log_scales, log_cutoffs, means,
        )  # fmt: skip
        log_background = compute_log_background(model)
        return Gaussians(log_scales, means, model.whiteners, log_cutoffs, log_background)

    def update_mixture(
        self, model: Mixture, moments: Moments, centers: Array, floor: Floor, past: np.ndarray
    ) -> Mixture:
        if not _is_on_device(moments.scatter):
            moments = Moments(*map(self.download, moments))
            model, centers = self._download_mixture(model), self.download(centers)
            return super().update_mixture(model, moments, centers, floor, past)
        (k, d), shape = model.means.shape, model.covariances.shape
        coefficients = self.upload(np.concatenate([moments.weights, past, floor.absolute]))
        old_means = old_covariances = None
        if past.any():
            old_means, old_covariances = self.upload(model.means), self.upload(model.covariances)
        means = self.device.empty((k, d), np.float64)
        covariances, whiteners = (self.device.empty(shape, np.float64) for _ in range(2))
        is_regularized = bool(floor.absolute.any())
        self.kernels(M_STEP).launch(
            "update_parameters", ceil_div(covariances.size + means.size, _THREADS), _THREADS,
            coefficients, self.upload(moments.offsets), moments.scatter, self.upload(centers),
            old_means, old_covariances, *describe_shape(shape, k, d).values(),
            floor.relative, is_regularized, means, covariances, whiteners,
        )  # fmt: skip
        if len(shape) == 3:
            self._factor_matrices(covariances, whiteners, len(JITTERS) if is_regularized else 0)
        return model._replace(means=means, covariances=covariances, whiteners=whiteners)

    def extrapolate_mixture(
        self, previous: Mixture, model: Mixture, momentum: float, max_change: float
    ) -> Mixture:
        if not _is_on_device(model.whiteners):
            previous, model = self._download_mixture(previous), self._download_mixture(model)
            return super().extrapolate_mixture(previous, model, momentum, max_change)
        (k, d), kernels = model.means.shape, self.kernels(M_STEP)
        old_whiteners = self.upload(previous.whiteners)
        both_weights = self.upload(np.concatenate([previous.weights, model.weights]))
        momenta, weights = self.device.empty(k + 1, np.float64), self.device.empty(k, np.float64)
        kernels.launch(
            "choose_momenta", 1, min(k * WARP, _MOMENTA_THREADS),
            both_weights[:k], both_weights[k:], old_whiteners, model.whiteners,
            *describe_shape(model.whiteners.shape, k, d).values(), momentum, max_change,
            momenta, weights,
        )  # fmt: skip

        def extrapolate(old_values: Buffer, values: Buffer) -> Buffer:
            new_values = self.device.empty(values.shape, np.float64)
            kernels.launch(
                "extrapolate_values", self.grid(values.size, _THREADS), _THREADS,
                old_values, values, values.size, values.size // len(values),
                momenta if len(values) == k else momenta[k:], new_values,
            )  # fmt: skip
            return new_values

        means = extrapolate(self.upload(previous.means), self.upload(model.means))
        whiteners = extrapolate(old_whiteners, model.whiteners)
        return model._replace(weights=weights, means=means, whiteners=whiteners)

    def invert_precisions(self, precisions: np.ndarray, scratch_bytes: int) -> tuple[Array, Array]:
        shape, device = precisions.shape, self.device
        if len(shape) < 3 or not fits_on_device(shape, device.limits, scratch_bytes):
            return super().invert_precisions(precisions, scratch_bytes)
        kernels, d = self.kernels(M_STEP), shape[1]
        reversed_precisions, inverses, covariances, whiteners = (
            device.empty(shape, np.float64) for _ in range(4)
        )
        is_invalid = device.zeros(1, np.int32)
        kernels.launch(
            "reverse_precisions", ceil_div(precisions.size, _THREADS), _THREADS,
            self.upload(precisions), precisions.size, d, MAX_ASYMMETRY, reversed_precisions,
            is_invalid,
        )  # fmt: skip
        self._factor_matrices(reversed_precisions, inverses, jitter_count=0)
        for part in self._iter_matrix_batches(shape):
            entry_count = inverses[part].size
            kernels.launch(
                "convert_precisions", ceil_div(entry_count, _THREADS), _THREADS,
                reversed_precisions[part], inverses[part], entry_count, d,
                covariances[part], whiteners[part], is_invalid,
            )  # fmt: skip
        if device.read(is_invalid)[0]:
            raise np.linalg.LinAlgError("A precision is not symmetric and positive definite.")
        return covariances, whiteners

    def export_covariances(self, model: Mixture, dtype: np.dtype) -> Sequence[np.ndarray]:
        shape = model.whiteners.shape
        if len(shape) < 3 or not _is_on_device(model.whiteners):
            return super().export_covariances(self._download_mixture(model), dtype)
        covariances, size = self.upload(model.covariances), model.whiteners.size
        arrays = self.device.empty((3 * shape[0], *shape[1:]), dtype)
        for part in self._iter_matrix_batches(shape):
            entry_count, output = covariances[part].size, arrays[part.start :]
            outputs = (output, None) if dtype == np.float32 else (None, output)
            self.kernels(M_STEP).launch(
                "export_matrices", ceil_div(entry_count, _THREADS), _THREADS,
                covariances[part], model.whiteners[part], entry_count, shape[1], size, *outputs,
            )  # fmt: skip
        return np.split(self.device.read(arrays), 3)

    def _factor_matrices(self, matrices: Buffer, inverses: Buffer, jitter_count: int) -> None:
        d = matrices.shape[1]
        threads = _THREADS if d <= _MAX_NARROW_FACTOR_COLUMNS else _FACTOR_THREADS
        for part in self._iter_matrix_batches(matrices.shape):
            self.kernels(M_STEP).launch(
                "factor_covariances", len(matrices[part]), threads,
                matrices[part], d, JITTERS[0], jitter_count, inverses[part],
            )  # fmt: skip

    def _iter_matrix_batches(self, shape: tuple[int, ...]) -> Iterator[slice]:
        step = max(1, _count_matrices_per_launch(shape[1], self.device.limits))
        return (slice(start, start + step) for start in range(0, shape[0], step))

    def _download_mixture(self, model: Mixture) -> Mixture:
        return Mixture._make(map(self.download, model))
