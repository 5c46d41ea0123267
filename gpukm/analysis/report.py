"""A result as HTML: a self-contained page, or a fragment for a notebook."""

import base64
import io
import warnings
from typing import Any

import jinja2
import matplotlib
import numpy as np

import gpukm
from gpukm.analysis import plots, printing
from gpukm.analysis.atomic import FilePath, refuse_overwriting, replacing
from gpukm.analysis.records import TreeTop
from gpukm.analysis.result import Result

_MOST_COLUMNS, _MOST_CUT_COLUMNS = 60, 8
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("gpukm.analysis"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def as_fragment(result: Result) -> str:
    return _TEMPLATES.get_template("notebook.html").render(_findings(result))


def write_report(result: Result, path: FilePath) -> None:
    refuse_overwriting(result.input_path, path)
    kinds, tree = plots.kinds_for(result), result.overview.tree
    page = _TEMPLATES.get_template("report.html").render(
        _findings(result),
        version=gpukm.__version__,
        images={kind: _image(result, kind) for kind in kinds if kind != "dendrogram"},
        tree=_cuttable(result, tree) if tree and "dendrogram" in kinds else None,
    )
    with replacing(path) as file:
        file.write(page.encode())


def _findings(result: Result) -> dict[str, Any]:
    return {
        "k": result.k,
        "headline": printing.headline(result),
        "facts": printing.facts(result),
        "comparison": printing.comparison_grid(result),
        "profile": printing.profile_grid(result, _MOST_COLUMNS, spreads=True),
        "n_hidden": max(0, len(result.overview.profile.names) - _MOST_COLUMNS),
        "colours": plots.colours(result.k).tolist(),
    }


def _image(result: Result, kind: str) -> str:
    """SVG whose text the browser sets, so that every script has a font."""
    image = io.BytesIO()
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "gpukm"}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        plots.draw(result, kind).savefig(image, format="svg", dpi=160, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _cuttable(result: Result, tree: TreeTop) -> dict[str, Any]:
    """What the page's script needs to show any cut, with positions from 0 to 1."""
    brackets, leaf_x = plots.tree_layout(tree)
    cuts, count = plots.cut_heights(tree), len(leaf_x)
    top = cuts[0] or 1.0
    # A result that was saved without rows has neither leaf means nor points.
    places = printing.telling_columns(result, _MOST_CUT_COLUMNS) if tree.profile.names else []
    points = result.overview.biplot.points
    if len(points):
        middle, extent = (points.max(0) + points.min(0)) / 2, np.ptp(points, axis=0).max() or 1.0
        points = (points - middle) / extent + 0.5
    profile = tree.profile
    return {
        "k": result.k,
        "colours": plots.colours(count).tolist(),
        "numbers": tree.numbers.tolist(),
        "brackets": ((brackets + np.array([0.5, 0])) / [count, top]).round(4).tolist(),
        "leafUnder": plots.leaf_under(tree),
        "leafX": ((leaf_x + 0.5) / count).round(4).tolist(),
        "cuts": (cuts / top).round(4).tolist(),
        "top": float(top),
        "sizes": profile.sizes.tolist(),
        "names": [profile.names[place] for place in places],
        "counts": profile.counts[:, places].tolist(),
        "means": np.nan_to_num(profile.means[:, places]).tolist(),
        "points": points.round(3).tolist(),
        "pointLeaves": tree.point_leaves.tolist(),
    }
