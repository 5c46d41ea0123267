"""The E step on CUDA: casting the model, choosing a strategy, and repeating its launches."""

from __future__ import annotations

import logging
from typing import NamedTuple

import numpy as np

from gpukm.backends.cuda.launch import round_up
from gpukm.backends.cuda.mixture_batches import E_STEP, GROUP_SIZE, THREADS, BatchedStep
from gpukm.backends.cuda.mixture_fused import NARROW_PITCHES, run_fused_step, supports_fused_step
from gpukm.backends.cuda.mixture_tied import WhitenedStep, supports_whitened_step
from gpukm.backends.cuda.mixture_update import CudaMixtureUpdate, describe_shape
from gpukm.backends.cuda.moments import (
    TOTAL_COUNT,
    CudaMoments,
    allocate_moments,
    collect_moments,
)
from gpukm.backends.cuda.workspace import Workspace
from gpukm.backends.gaussians import get_min_log_cutoff
from gpukm.backends.score_bounds import compute_score_bounds
from gpukm.protocols import Array, Chunk
from gpukm.protocols.mixture import Expectation, Gaussians, RowOutput, output_layout

logger = logging.getLogger(__name__)

_CACHE_NAME = "mixture_step"


class _Request(NamedTuple):
    moments: bool
    per_row: RowOutput | None
    marks_ambiguous: bool = False
    is_whitened: bool = False


class CudaMixture(CudaMoments, CudaMixtureUpdate):
    def mixture_step(
        self,
        chunk: Chunk,
        gaussians: Gaussians,
        *,
        moments: bool = False,
        per_row: RowOutput | None = None,
    ) -> Expectation:
        """The totals and the moments' weights come back on the host, from one wait."""
        workspace, report = self._run_step(chunk, gaussians, _Request(moments, per_row))
        sums = collect_moments(workspace, report[TOTAL_COUNT:], chunk) if moments else None
        return Expectation(report[:TOTAL_COUNT], sums, workspace["output"])

    def label_rows(self, chunk: Chunk, gaussians: Gaussians) -> tuple[Array, bool]:
        request = _Request(moments=False, per_row="labels", marks_ambiguous=True)
        workspace, (_, ambiguous_count) = self._run_step(chunk, gaussians, request)
        return workspace["output"], bool(ambiguous_count)

    def _run_step(
        self, chunk: Chunk, gaussians: Gaussians, request: _Request
    ) -> tuple[Workspace, np.ndarray]:
        """Return the finished workspace, and its `report`."""
        request = request._replace(is_whitened=supports_whitened_step(gaussians))
        if request.is_whitened:
            workspace = self._start_or_repeat_step(chunk, gaussians, request)
            report = self.device.read(workspace["report"])
            if not np.isnan(report[0]):
                return workspace, report
            logger.debug("The tied model's means are too far apart to whiten about one origin.")
            del workspace
            request = request._replace(is_whitened=False)
        workspace = self._start_or_repeat_step(chunk, gaussians, request)
        return workspace, self.device.read(workspace["report"])

    def _start_or_repeat_step(
        self, chunk: Chunk, gaussians: Gaussians, request: _Request
    ) -> Workspace:
        # Everything that the launches depend on, besides the model's values.
        key = (
            request, gaussians.means.shape, gaussians.whiteners.shape, gaussians.log_background,
            chunk.data, chunk.weights, chunk.scratch_bytes,
        )  # fmt: skip
        cached_key, workspace = chunk.cache.pop(_CACHE_NAME, (None, None))
        if cached_key == key:
            self._cast_parameters(gaussians, workspace)
            workspace.repeat_launches()
        else:
            del workspace  # Frees the stale scratch first.
            workspace = self._start_step(chunk, gaussians, request)
        is_repeatable = request.per_row is None and chunk.data.dtype == chunk.dtype
        if is_repeatable and workspace.allocated_bytes <= chunk.cache_bytes:
            chunk.cache[_CACHE_NAME] = key, workspace
        return workspace

    def _start_step(self, chunk: Chunk, gaussians: Gaussians, request: _Request) -> Workspace:
        """Launch a step, which will fill the returned workspace's `report` and `output`."""
        moments, per_row, marks_ambiguous, is_whitened = request
        score_bounds = None
        if marks_ambiguous:
            score_bounds = self.upload(compute_score_bounds(gaussians, is_whitened=is_whitened))
        workspace = self._allocate_parameters(gaussians, chunk.dtype)
        self._cast_parameters(gaussians, workspace)
        if moments:
            allocate_moments(workspace)
        else:
            workspace.allocate(totals=(TOTAL_COUNT, np.float64))
            workspace.fill_zeros(workspace["totals"])
            workspace["report"] = workspace["totals"]
        output = None
        if per_row is not None:
            output = self.device.empty(*output_layout(chunk, gaussians, per_row))
        workspace.update(output=output, score_bounds=score_bounds)
        if per_row is None and moments and supports_fused_step(self, workspace, chunk):
            run_fused_step(self, workspace, chunk)
        else:
            step_type = WhitenedStep if is_whitened else BatchedStep
            step_type(self, workspace, chunk, moments).run(per_row, output)
        return workspace

    def _allocate_parameters(self, gaussians: Gaussians, dtype: np.dtype) -> Workspace:
        """Return a workspace with the arrays that `cast_parameters` writes."""
        (k, d), is_full = gaussians.means.shape, gaussians.is_full
        pitch = next((width for width in NARROW_PITCHES if width >= d), round_up(d, 4))
        whitener_size = len(gaussians.whiteners) * pitch * (pitch if is_full else 1)
        workspace = Workspace(self.device, **describe_shape(gaussians.whiteners.shape, k, d))
        workspace.update(
            parameter_pitch=pitch,
            mean_pitch=pitch,
            log_background=gaussians.log_background,
            outcome_count=gaussians.n_outcomes,
        )
        workspace.allocate(
            log_scales=(k, dtype),
            log_cutoffs=(k, dtype),
            means=(k * pitch, dtype),
            whiteners=(whitener_size, dtype),
            grouped_parameters=(0 if is_full else 2 * round_up(k, GROUP_SIZE) * pitch, dtype),
        )
        return workspace

    def _cast_parameters(self, gaussians: Gaussians, workspace: Workspace) -> None:
        dtype = workspace["means"].dtype
        arguments = {
            **workspace,
            "model_log_scales": self.upload(gaussians.log_scales),
            "model_log_cutoffs": self.upload(gaussians.log_cutoffs),
            "model_means": self.upload(gaussians.means),
            "model_whiteners": self.upload(gaussians.whiteners),
            "min_log_cutoff": get_min_log_cutoff(dtype),
        }
        kernels = self.kernels(E_STEP, REAL=dtype)
        grid = self.grid(max(workspace["whiteners"].size, workspace["means"].size), THREADS)
        kernels.bind_by_name("cast_parameters", grid, THREADS, arguments)()
