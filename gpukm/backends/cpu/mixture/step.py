"""The fused E and M pass: each tile of rows is read once and finished while it is in cache."""

from typing import Any, NamedTuple

import numpy as np

from gpukm.backends.cpu.jit import inline, kernel
from gpukm.backends.cpu.mixture.densities import (
    diagonal_distances,
    exponentiate,
    find_certain_labels,
    full_distances,
    largest_density,
    whiten,
)
from gpukm.backends.cpu.mixture.strips import fill_strip, strip_lanes
from gpukm.backends.cpu.mixture.sums import (
    add_listed_offsets,
    add_listed_squares,
    add_outer_products,
    add_strip_moments,
    listed_gaps,
)
from gpukm.backends.cpu.simd import (
    convert,
    count_bits,
    lane_sum,
    lanes_of,
    load,
    load_first,
    lowest_bit,
    splat,
    store,
    store_first,
    where,
)


class Model(NamedTuple):
    """`Gaussians` in the rows' dtype."""

    log_scales: np.ndarray
    log_cutoffs: np.ndarray  # (k + 1,), the background's last
    log_background: Any
    means: np.ndarray
    triangles: np.ndarray  # (k, d, d); (1, d, d) if tied; empty for diagonals
    scales: np.ndarray  # (k, d) or (k, 1); empty for k triangles
    origin: np.ndarray  # (d,) if tied: rows are whitened about it; else empty
    centers: np.ndarray  # the means, whitened likewise if tied
    crowded: float  # the share of a tile's rows from which summing them all beats listing them
    score_bounds: np.ndarray  # (k + 1, 4) for `label_rows`; else empty


class Scratch(NamedTuple):
    strips: np.ndarray  # (strips, padded d, lanes)
    shares: np.ndarray  # (strips, k + 1, lanes), squared distances and then relative densities
    survivors: np.ndarray  # (strips, k) bit masks of the shares that are not 0
    factors: np.ndarray  # (rows,) what turns a share into a weighted responsibility
    rows: np.ndarray  # (rows,)
    weights: np.ndarray  # (rows,)
    panels: np.ndarray


class Outputs(NamedTuple):
    """Those that are not wanted are empty."""

    totals: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray
    scatter: np.ndarray  # (k or 1, d or 1, d)
    labels: np.ndarray
    log_densities: np.ndarray
    probabilities: np.ndarray


@inline
def _measure(tile: np.ndarray, n_strips: int, model: Model, scratch: Scratch) -> None:
    strips, shares, lanes = scratch.strips, scratch.shares, strip_lanes(tile)
    for strip in range(n_strips):
        fill_strip(tile, strip * lanes, strips[strip])
        if len(model.origin):
            whiten(strips[strip], model.origin, model.triangles[0])
        if len(model.scales):
            diagonal_distances(strips[strip], model.centers, model.scales, shares[strip])
    if not len(model.scales):
        for component in range(len(model.means)):
            mean, triangle = model.means[component], model.triangles[component]
            for strip in range(n_strips):
                distances = full_distances(strips[strip], mean, triangle)
                store(shares[strip], component * lanes, distances)


@inline
def _normalise(
    strip: int, first: int, row_weights: np.ndarray, model: Model, scratch: Scratch, out: Outputs
) -> None:
    """Finish the E step for the strip that starts at row `first`."""
    shares, lanes = scratch.shares[strip], strip_lanes(row_weights)
    count = min(lanes, len(row_weights) - first)
    if len(model.score_bounds):
        certain_labels = find_certain_labels(shares, model.score_bounds)
        store_first(out.labels, first, count, convert(certain_labels, out.labels))
        return
    top, labels = largest_density(shares, model.log_scales, model.log_background)
    if len(out.labels):
        store_first(out.labels, first, count, convert(labels, out.labels))
        if not len(out.weights):
            out.totals[0] += lane_sum(convert(top, out.totals))
            return
    log_densities, background, total = exponentiate(
        shares,
        top,
        model.log_scales,
        model.log_cutoffs,
        model.log_background,
        scratch.survivors[strip],
    )
    weights = load_first(row_weights, first, count, lanes)
    factors = where(weights > 0, weights / total, 0)
    store(scratch.factors, strip * lanes, factors)
    out.totals[0] += lane_sum(convert(where(weights > 0, log_densities * weights, 0), out.totals))
    out.totals[1] += lane_sum(background * factors)
    if len(out.log_densities):
        store_first(out.log_densities, first, count, log_densities)
    if len(out.probabilities):
        store(shares, len(model.means) * lanes, background)
        store(scratch.weights, 0, 1 / total)
        for lane in range(count):
            for outcome in range(out.probabilities.shape[1]):
                probability = shares[outcome, lane] * scratch.weights[lane]
                out.probabilities[first + lane, outcome] = probability


@inline
def _weigh_all(component: int, n_strips: int, scratch: Scratch) -> float:
    lanes = strip_lanes(scratch.shares)
    total = splat(scratch.shares.dtype.type(0), lanes)
    for strip in range(n_strips):
        share = load(scratch.shares[strip], component * lanes, lanes)
        weights = share * load(scratch.factors, strip * lanes, lanes)
        store(scratch.weights, strip * lanes, weights)
        total += weights
    return lane_sum(total)


@inline
def _list_survivors(component: int, n_strips: int, n_rows: int, scratch: Scratch) -> Any:
    lanes, count, total = strip_lanes(scratch.shares), 0, 0.0
    for strip in range(n_strips):
        mask = scratch.survivors[strip, component]
        while mask:
            lane = lowest_bit(mask)
            mask &= mask - 1
            row = strip * lanes + lane
            weight = scratch.shares[strip, component, lane] * scratch.factors[row]
            scratch.rows[count], scratch.weights[count] = row, weight
            count, total = count + (row < n_rows), total + weight
    return scratch.rows[:count], total


@inline
def _start_tied_panels(tile: np.ndarray, origin: np.ndarray, panels: np.ndarray) -> None:
    d, lanes = len(origin), lanes_of(origin)
    for column in range(0, d, lanes):
        center = load_first(origin, column, d - column, lanes)
        plain, weighted = panels[0, column // lanes], panels[1, column // lanes]
        for row in range(len(tile)):
            store(plain, row * lanes, listed_gaps(tile, row, column, center, origin))
            store(weighted, row * lanes, splat(origin.dtype.type(0), lanes))


@inline
def _add_moments(
    tile: np.ndarray, n_strips: int, model: Model, scratch: Scratch, out: Outputs
) -> None:
    """A tied scatter is summed as (row - expected mean)(row - origin)ᵀ: one product a row."""
    tied, k, panels = len(model.origin) > 0, len(model.means), scratch.panels
    if tied:
        _start_tied_panels(tile, model.origin, panels)
    for component in range(k):
        count = 0
        for strip in range(n_strips):
            count += count_bits(scratch.survivors[strip, component])
        if count == 0:
            continue
        mean, offsets = model.means[component], out.offsets[component]
        scatter = out.scatter[0 if tied else component]
        if count > model.crowded * len(tile):
            out.weights[component] += _weigh_all(component, n_strips, scratch)
            add_strip_moments(scratch.strips[:n_strips], scratch.weights, mean, offsets, scatter)
            continue
        rows, total = _list_survivors(component, n_strips, len(tile), scratch)
        out.weights[component] += total
        if len(scatter) == 1:
            add_listed_squares(tile, rows, scratch.weights, mean, offsets, scatter)
        else:
            add_listed_offsets(tile, rows, scratch.weights, mean, offsets, panels, tied)
            if not tied:
                add_outer_products(panels, len(rows), scatter)
    if tied:
        add_outer_products(panels, len(tile), out.scatter[0])


@kernel
def add_expectation(
    data: np.ndarray, row_weights: np.ndarray, model: Model, scratch: Scratch, out: Outputs
) -> None:
    lanes = strip_lanes(data)
    for start in range(0, len(data), len(scratch.rows)):
        tile = data[start : start + len(scratch.rows)]
        n_strips = (len(tile) + lanes - 1) // lanes
        _measure(data[start:], n_strips, model, scratch)
        for strip in range(n_strips):
            _normalise(strip, start + strip * lanes, row_weights, model, scratch, out)
        if len(out.weights):
            _add_moments(tile, n_strips, model, scratch, out)
