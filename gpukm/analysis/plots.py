"""Figures of a result. They draw summaries, so their cost does not grow with the rows."""

import colorsys
import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import LineCollection, PatchCollection, PolyCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse, RegularPolygon
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator
from scipy.cluster.hierarchy import leaves_list
from scipy.spatial import KDTree

from gpukm.analysis.printing import CRITERIA, telling_columns, visible
from gpukm.analysis.records import Biplot, TreeTop
from gpukm.analysis.result import Result

_INK, _FAINT = "#24292f", "#9aa0a6"
_FIRST_COLOURS = [to_hex(colormaps["tab10"](index)) for index in (0, 1, 2, 3, 4, 5, 6, 9, 8)]
_HALO = [withStroke(linewidth=2.5, foreground="white")]
_MOST_RAYS, _MOST_BOXES, _MOST_LABELS = 10, 12, 64
_ELLIPSE_RADIUS = math.sqrt(-2 * math.log(0.1))  # holds 90% of a Gaussian


class Plot(Figure):
    """Shows itself in a notebook, whether or not pyplot is in use."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def colours(k: int) -> np.ndarray:
    """A cluster's colour depends on its number alone."""
    later = (
        colorsys.hls_to_rgb(number * 0.381966 % 1, (0.3, 0.42, 0.56)[number % 3], 0.62)
        for number in range(len(_FIRST_COLOURS), k)
    )
    return np.array([*_FIRST_COLOURS, *map(to_hex, later)][:k])


def kinds_for(result: Result) -> list[str]:
    applies = {
        "criteria": len(result.lines) > 1,
        "biplot": True,
        "dendrogram": result.overview.tree is not None and len(result.overview.tree.merges) > 0,
        "umatrix": result.method == "som",
        "silhouette": len(result.overview.silhouettes) > 0,
        "boxes": bool(result.overview.profile.names),
    }
    return [kind for kind in applies if applies[kind]]


def draw(result: Result, kind: str) -> Figure:
    kind = "criteria" if kind == "elbow" else kind
    if kind not in {*kinds_for(result), "criteria"}:
        raise ValueError(f"This result has the plots {', '.join(kinds_for(result))}. Got {kind!r}.")
    return _PLOTS[kind](result)


def tree_layout(tree: TreeTop) -> tuple[np.ndarray, np.ndarray]:
    """Each merge's bracket as four (x, height) points, and each leaf's x."""
    count = len(tree.merges) + 1
    x = np.zeros(2 * count - 1)
    x[leaves_list(np.pad(tree.merges.astype(float), [(0, 0), (0, 2)]))] = np.arange(count)
    for index, children in enumerate(tree.merges):
        x[count + index] = x[children].mean()
    y = np.concatenate([np.zeros(count), tree.heights])
    tops = np.repeat(tree.heights[:, None], 2, axis=1)
    heights = np.column_stack([y[tree.merges[:, 0]], tops, y[tree.merges[:, 1]]])
    return np.stack([x[tree.merges].repeat(2, axis=1), heights], axis=-1), x[:count]


def leaf_under(tree: TreeTop) -> list[int]:
    """One leaf below each merge."""
    leaves = list(range(len(tree.merges) + 1))
    for child in tree.merges[:, 0]:
        leaves.append(leaves[child])
    return leaves[len(tree.merges) + 1 :]


def cut_heights(tree: TreeTop) -> np.ndarray:
    """Where to draw the cut into 1, 2, ... clusters."""
    levels = np.maximum.accumulate([0, *tree.heights])
    return ((levels + np.append(levels[1:], 1.08 * levels[-1])) / 2)[::-1]


def _panels(count: int, across: int, width: float, height: float) -> tuple[Figure, list[Any]]:
    across = min(across, count)
    down = math.ceil(count / across)
    figure = Plot(figsize=(width, height * down), layout="constrained")
    panels = [figure.add_subplot(down, across, place + 1) for place in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(_FAINT)
        axes.tick_params(color=_FAINT, labelsize=9)
    return figure, panels


def _literal(text: str) -> dict[str, Any]:
    """Users' text is never read as mathematics or TeX."""
    text = visible(text if len(text) <= 32 else text[:31] + "\N{HORIZONTAL ELLIPSIS}")
    return {"text": text, "parse_math": False, "usetex": False}


def _criteria(result: Result) -> Figure:
    keys = [
        key for key in ("within_ss", "ccc", "pseudo_f", "bic", "aicc") if key in result.lines[0]
    ]
    figure, panels = _panels(len(keys) + 1, 4, 11, 2.8)
    ks = [line["k"] for line in result.lines]
    for axes, key in zip(panels, [*keys, "silhouette"], strict=True):
        axes.axvline(result.k, color="#e3e8ee", linewidth=9)
        axes.plot(ks, [line[key] for line in result.lines], ".-", color=_INK, linewidth=1)
        pick, title = "elbow" if key == "within_ss" else key, CRITERIA[key]
        for line in result.lines:
            if pick in line["picked_by"].split(", "):
                axes.plot(line["k"], line[key], "o", color=_INK, markersize=11, fillstyle="none")
                title += f": {'elbow' if pick == 'elbow' else 'best'} at {line['k']}"
        axes.set_title(title, fontsize=10, weight="bold" if key == result.chosen_by else "normal")
        axes.set(xlabel="k", xlim=(ks[0] - 0.5, ks[-1] + 0.5), ymargin=0.1)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    return figure


def _biplot(result: Result) -> Figure:
    plot, palette = result.overview.biplot, colours(result.k)
    figure, [axes] = _panels(1, 1, 8, 5.6)
    area = float(np.clip(8000 / max(len(plot.points), 1), 4, 18))
    axes.scatter(*plot.points.T, area, palette[plot.labels], alpha=0.6, lw=0, rasterized=True)
    for number, covariance in enumerate([] if plot.covariances is None else plot.covariances):
        variances, directions = np.linalg.eigh(covariance)
        width, height = 2 * _ELLIPSE_RADIUS * np.sqrt(np.maximum(variances, 0))
        angle = math.degrees(math.atan2(directions[1, 0], directions[0, 0]))
        outline = {"angle": angle, "fill": False, "color": palette[number]}
        axes.add_patch(Ellipse(plot.centers[number], width, height, **outline))
    sizes = np.array(result.sizes)
    areas = 110 + (500 if result.k <= 12 else 170) * sizes / sizes.max()
    for number in np.flatnonzero(sizes)[:_MOST_LABELS]:
        axes.scatter(*plot.centers[number], areas[number], palette[number], ec="white", zorder=4)
        centred = {"ha": "center", "va": "center_baseline", "zorder": 4}
        axes.text(*plot.centers[number], number, color="white", size=7.5, weight="bold", **centred)
    axes.set_xlabel(f"Principal component 1 ({plot.shares[0]:.0%} of variance)")
    axes.set_ylabel(f"Principal component 2 ({plot.shares[1]:.0%})")
    axes.set_aspect("equal", adjustable="datalim")
    _draw_rays(axes, plot)
    return figure


def _draw_rays(axes: Any, plot: Biplot) -> None:
    lengths = np.hypot(*plot.loadings.T)
    longest = np.argsort(-lengths, kind="stable")[:_MOST_RAYS]
    longest = longest[lengths[longest] >= 0.2 * lengths.max()]  # stubs would only hide clusters
    points = plot.points if len(plot.points) else plot.centers
    reach = np.quantile(np.hypot(*points.T), 0.98) or 1.0
    tips = plot.loadings[longest] * reach / lengths.max()
    axes.update_datalim(1.15 * tips)
    axes.autoscale_view()
    line_height = 0.04 * max(np.ptp(axes.get_ylim()), np.ptp(axes.get_xlim()) * 0.7)
    placed: list[tuple[float, float]] = []
    for index in np.argsort(np.abs(tips[:, 1])):
        x, y = tips[index]
        for other_x, other_y in sorted(placed, key=lambda other: abs(other[1])):
            is_near = other_x * x >= 0 and abs(other_x - x) < 7 * line_height
            if is_near and abs(other_y - y) < line_height:
                y = other_y + math.copysign(line_height, tips[index, 1])
        placed.append((x, y))
        arrow = {"arrowstyle": "-|>", "color": _INK, "lw": 0.8, "shrinkA": 0, "shrinkB": 0}
        axes.annotate("", tips[index], (0, 0), arrowprops=arrow, annotation_clip=False, zorder=3)
        style = {"size": 9, "color": _INK, "path_effects": _HALO, "zorder": 5, "va": "center"}
        label = axes.text(x + math.copysign(line_height / 4, x), y, "", **style)
        label.set(ha="left" if x >= 0 else "right", **_literal(plot.names[longest[index]]))
    if len(lengths) > len(longest):
        axes.set_title(f"The {len(longest)} longest of {len(lengths)} rays", size=9, loc="right")


def _silhouette(result: Result) -> Figure:
    values, labels = result.overview.silhouettes, result.overview.silhouette_labels
    figure, [axes] = _panels(1, 1, 8, float(np.clip(2 + 0.16 * result.k, 4, 11)))
    # Each cluster gets room for its number, however small it is.
    least, top, ticks = len(values) / max(30, 1.5 * result.k), 0.0, {}
    for number, colour in enumerate(colours(result.k)):
        if len(own := values[labels == number]):
            room = max(len(own), least) + least / 5
            shares = np.linspace(0, 1, 100)
            rows = top + (room - len(own)) / 2 + shares * len(own)
            axes.fill_betweenx(
                rows, np.quantile(own, 0.995 - 0.99 * shares), color=colour, linewidth=0.4
            )
            ticks[top + room / 2], top = str(number), top + room
    axes.axvline(values.mean(), color=_INK, linestyle="--", linewidth=1)
    if len(ticks) > _MOST_LABELS:
        ticks = dict(list(ticks.items())[:: math.ceil(len(ticks) / _MOST_LABELS)])
    axes.set_yticks(list(ticks), list(ticks.values()), size=8)
    sampled = f", in a sample of {len(values):,} rows" * result.lines[0]["silhouette_sampled"]
    axes.set(
        ylim=(top, 0), ylabel="Cluster", xlabel=f"Silhouette (mean {values.mean():.3f}{sampled})"
    )
    return figure


def _boxes(result: Result) -> Figure:
    profile, places = result.overview.profile, telling_columns(result, _MOST_BOXES)
    across = 4 if result.k <= 8 else 2 if result.k <= 24 else 1
    figure, panels = _panels(len(places), across, min(11, 11 * len(places) / across), 2.3)
    x = np.arange(result.k)
    for axes, place in zip(panels, places, strict=True):
        low, lower, median, upper, high = profile.quantiles[:, place].T
        axes.vlines(x, low, high, colors=colours(result.k), linewidth=1.2)
        sides = x[:, None] + [-0.33, 0.33, 0.33, -0.33]
        corners = np.dstack([sides, np.column_stack([lower, lower, upper, upper])])
        axes.add_collection(PolyCollection(list(corners), color=colours(result.k), zorder=2))
        axes.hlines(median, x - 0.33, x + 0.33, colors=_INK, linewidth=1.2, zorder=3)
        axes.title.set(size=10, **_literal(profile.names[place]))
        axes.set_xticks(x[:: math.ceil(result.k / 25)])
        axes.set_xlim(-0.6, result.k - 0.4)
    some = f"; the {len(places)} most telling columns" * (len(places) < len(profile.names))
    figure.supxlabel(f"Cluster (quartiles; whiskers at 5% and 95%{some})", size=9)
    return figure


def _dendrogram(result: Result) -> Figure:
    tree = result.overview.tree
    assert tree is not None
    figure, [axes] = _panels(1, 1, 11, 4.5)
    brackets, leaf_x = tree_layout(tree)
    leaf_colours = colours(result.k)[tree.numbers[result.k - 1]]
    joined = len(leaf_x) - result.k
    strokes = [*leaf_colours[leaf_under(tree)[:joined]], *[_FAINT] * (result.k - 1)]
    axes.add_collection(LineCollection(list(brackets), colors=strokes))
    axes.scatter(leaf_x, np.zeros(len(leaf_x)), 28, leaf_colours, zorder=3)
    axes.axhline(cut_heights(tree)[result.k - 1], color=_INK, linestyle="--", linewidth=1)
    step = math.ceil(len(leaf_x) / _MOST_LABELS)
    sizes = [f"{size:,}" for size in tree.profile.sizes[::step]]
    axes.set_xticks(leaf_x[::step], sizes, rotation=90, size=8)
    axes.set(xlabel="Rows in each branch", ylabel="Height", xlim=(-1, len(leaf_x)))
    return figure


def _umatrix(result: Result) -> Figure:
    positions, fit = result.fit.estimator.grid_positions_[:, ::-1], result.fit
    pairs = KDTree(positions).query_pairs(1.01, output_type="ndarray")
    gaps = np.linalg.norm(fit.centers[pairs[:, 0]] - fit.centers[pairs[:, 1]], axis=1)
    totals = np.bincount(pairs.ravel(), gaps.repeat(2), result.k)
    means = totals / np.maximum(np.bincount(pairs.ravel(), minlength=result.k), 1)
    across, down = np.ptp(positions, axis=0) + 1
    figure, [axes] = _panels(1, 1, 8, float(np.clip(6.5 * down / across, 2.2, 8)))
    sides = 4 if (positions == positions.round()).all() else 6
    shape = {"radius": 0.5 / math.cos(math.pi / sides), "orientation": math.pi / 4 * (sides == 4)}
    tiles = [RegularPolygon(position, sides, **shape) for position in positions]
    cells = PatchCollection(tiles, array=means, cmap="Greys", edgecolor=_FAINT)
    axes.add_collection(cells)
    sizes, cell_points = np.array(result.sizes)[fit.numbers], 400 / max(across, down, 6)
    areas = cell_points**2 * (0.12 + 0.35 * sizes / sizes.max()) * (sizes > 0)
    axes.scatter(*positions.T, areas, colours(result.k)[fit.numbers], edgecolor="white")
    for node in np.flatnonzero(sizes) if result.k <= 2 * _MOST_LABELS else []:
        centred = {"ha": "center", "va": "center_baseline"}
        axes.text(
            *positions[node], fit.numbers[node], color="white", size=8, weight="bold", **centred
        )
    axes.set(aspect="equal", xmargin=0.01, ymargin=0.01)
    axes.invert_yaxis()
    axes.set_axis_off()
    figure.colorbar(cells, label="Mean distance to neighbours", shrink=0.8)
    return figure


_PLOTS: dict[str, Callable[[Result], Figure]] = {
    "criteria": _criteria,
    "biplot": _biplot,
    "dendrogram": _dendrogram,
    "umatrix": _umatrix,
    "silhouette": _silhouette,
    "boxes": _boxes,
}
