"""Moments and the EM step."""

import numpy as np

from gpukm.backends.host import row_blocks
from gpukm.backends.mixture_update import HostMixtureUpdate
from gpukm.backends.reference.centers import sum_by_label
from gpukm.protocols import Array, Chunk
from gpukm.protocols.mixture import (
    AMBIGUOUS,
    Expectation,
    Gaussians,
    Moments,
    RowOutput,
    output_layout,
)

_WIDEST_BLOCK = 2048  # keeps 32 rows in a block, below which matrix products crawl


def zero_moments(k: int, d: int, full: bool) -> Moments:
    return Moments(np.zeros(k), np.zeros((k, d)), np.zeros((k, d, d) if full else (k, d)))


def empty_output(chunk: Chunk, gaussians: Gaussians, kind: RowOutput | None) -> np.ndarray | None:
    return None if kind is None else np.empty(*output_layout(chunk, gaussians, kind))


class ReferenceMixture(HostMixtureUpdate):
    def label_rows(self, chunk: Chunk, gaussians: Gaussians) -> tuple[Array, bool]:
        totals, _, labels = self.mixture_step(chunk, gaussians, per_row="labels")
        if np.isfinite(totals[0]):
            return labels, False
        return np.full(chunk.n_rows, AMBIGUOUS, np.int32), True

    def moments(
        self, chunk: Chunk, labels: np.ndarray | None, means: np.ndarray, *, full: bool = False
    ) -> Moments:
        k, d = means.shape
        weights, offsets, scatter = zero_moments(k, d, full)
        for block in row_blocks(chunk.n_rows, d):
            rows = chunk.data[block]
            members = np.zeros(len(rows), np.int32) if labels is None else labels[block]
            row_weights = np.ones(len(rows)) if chunk.weights is None else chunk.weights[block]
            gaps = rows - means[members]
            weighted = gaps * row_weights[:, None]
            weights += np.bincount(members, row_weights, k)
            offsets += sum_by_label(weighted, members, k)
            if full:
                for cluster in np.unique(members):
                    inside = members == cluster
                    scatter[cluster] += np.einsum("ij,ik->jk", weighted[inside], gaps[inside])
            else:
                scatter += sum_by_label(weighted * gaps, members, k)
        return Moments(weights, offsets, scatter)

    def mixture_step(
        self,
        chunk: Chunk,
        gaussians: Gaussians,
        *,
        moments: bool = False,
        per_row: RowOutput | None = None,
    ) -> Expectation:
        k, d = gaussians.means.shape
        totals, output = np.zeros(2), empty_output(chunk, gaussians, per_row)
        sums = zero_moments(k, d, gaussians.is_full) if moments else None
        for block in row_blocks(chunk.n_rows, min(k * d, _WIDEST_BLOCK)):
            gaps = np.ascontiguousarray(chunk.data[block].T) - gaussians.means[:, :, None]
            with np.errstate(all="ignore"):
                log_densities, shares = _responsibilities(gaps, gaussians)
                if output is not None:
                    output[block] = _row_output(per_row, log_densities, shares, gaussians)
                if chunk.weights is not None:
                    weights = chunk.weights[block]
                    log_densities = np.where(weights > 0, log_densities * weights, 0)
                    shares = np.where(weights > 0, shares * weights, 0)
            totals += log_densities.sum(), shares[k:].sum()
            if sums is not None:
                _add_soft_moments(sums, gaps, shares[:k])
        if sums is not None and gaussians.is_tied:
            sums = sums._replace(scatter=sums.scatter.sum(axis=0, keepdims=True))
        return Expectation(totals, sums, output)


def _responsibilities(gaps: np.ndarray, gaussians: Gaussians) -> tuple[np.ndarray, np.ndarray]:
    """Log densities (n,) and probabilities (n_outcomes, n), from (k, d, n) differences."""
    whiteners = gaussians.whiteners
    white = whiteners @ gaps if gaussians.is_full else whiteners[:, :, None] * gaps
    logs = gaussians.log_scales[:, None] - 0.5 * np.einsum("cjn,cjn->cn", white, white)
    if gaussians.n_outcomes > len(logs):
        logs = np.vstack([logs, np.full(logs.shape[1], gaussians.log_background)])
    top = logs.max(axis=0)
    shares = np.exp(logs - top)
    total = shares.sum(axis=0)
    return top + np.log(total), shares / total


def _row_output(
    kind: RowOutput | None, log_densities: np.ndarray, shares: np.ndarray, gaussians: Gaussians
) -> np.ndarray:
    if kind == "labels":
        labels = shares.argmax(axis=0)
        return np.where(labels < len(gaussians.means), labels, -1)
    return log_densities if kind == "log_densities" else shares.T


def _add_soft_moments(sums: Moments, gaps: np.ndarray, shares: np.ndarray) -> None:
    weights, offsets, scatter = sums
    weighted = gaps * shares[:, None, :]
    weights += shares.sum(axis=1)
    offsets += weighted.sum(axis=2)
    if scatter.ndim == 3:
        scatter += weighted @ gaps.transpose(0, 2, 1)
    else:
        scatter += np.einsum("cjn,cjn->cj", weighted, gaps)
