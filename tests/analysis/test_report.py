import base64
import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.patches import Ellipse
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale

import gpukm
from gpukm.analysis.plots import colours, kinds_for
from tests.analysis.conftest import MEASUREMENTS, shops

MARKUP = "</script><img src=x onerror=document.title='run'>"
MATHS = r"$\frac{ 猫 $"

# Runs in the page after its own script, and leaves what it saw in the title.
READER = """<script>addEventListener("load", () => {
  const sizes = () => [...table.tBodies[0].rows].map((row) => Number(row.cells[1].textContent));
  const seen = { title: document.title, first: sizes(), picture: points.toDataURL() };
  slider.value = 5;
  slider.dispatchEvent(new Event("input"));
  seen.slid = sizes();
  seen.mean = table.tBodies[0].rows[4].cells[3].textContent;
  seen.picture = seen.picture !== points.toDataURL();
  const at = new DOMPoint(100, toY(tree.cuts[1])).matrixTransform(svg.getScreenCTM());
  svg.dispatchEvent(new PointerEvent("pointerdown", { buttons: 1, clientX: at.x, clientY: at.y }));
  seen.dragged = sizes();
  seen.head = table.tHead.rows[0].cells[3].textContent;
  seen.images = [...document.images].map((image) => image.naturalWidth > 0);
  document.title = JSON.stringify(seen);
});</script>"""


@pytest.fixture(scope="module")
def tree_report(tmp_path_factory):
    table = shops()[0].rename(columns={"sales": MARKUP, "margin": MATHS})
    result = gpukm.cluster(table, range(2, 5), method="ward")
    result.report(path := tmp_path_factory.mktemp("report") / "r.html")
    return table, result, path.read_text(encoding="utf-8")


def test_the_report_is_self_contained_and_text_stays_text(tree_report):
    _, result, page = tree_report
    assert not re.search(r"""(src|href)=["'](?!data:)|url\(|@import""", page)
    assert "<img src=x" not in page and "<img" not in result._repr_html_()
    assert MARKUP in html.unescape(page) and MARKUP in html.unescape(result._repr_html_())
    boxes = re.search(r'id="boxes" src="[^,]+,([^"]+)', page)[1]
    assert MATHS in base64.b64decode(html.unescape(boxes)).decode()


def test_the_reader_moves_the_cut_in_a_browser(tmp_path, tree_report):
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if browser is None:
        pytest.skip("needs chromium")
    table, _, page = tree_report
    (path := tmp_path / "r.html").write_text(page + READER, encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", path.as_uri()]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", shown)[1]))
    five = gpukm.cluster(table, 5, method="ward")
    assert (seen["first"], seen["slid"], seen["dragged"]) == ([30, 20, 10], five.sizes, [30, 30])
    assert float(seen["mean"].replace(",", "")) == round(five.profile()[f"{MARKUP}_mean"][4])
    assert seen["picture"] and seen["images"] == [True] * 4
    assert seen["head"] == MARKUP and seen["title"].startswith("3 clusters")


def test_the_biplot_follows_its_definition(penguins, penguin_mixture):
    X = scale(penguins[MEASUREMENTS].dropna())
    pca, plot = PCA(2).fit(X), penguin_mixture.overview.biplot
    np.testing.assert_allclose(plot.loadings, pca.components_.T)  # largest loading positive
    np.testing.assert_allclose(np.sort(plot.points, axis=0), np.sort(pca.transform(X), axis=0))
    [axes] = penguin_mixture.plot("biplot").axes
    assert axes.get_aspect() == 1 and "69%" in axes.get_xlabel()
    assert set(MEASUREMENTS) <= {text.get_text() for text in axes.texts}
    ellipses = [patch for patch in axes.patches if isinstance(patch, Ellipse)]
    assert [to_hex(ellipse.get_edgecolor()) for ellipse in ellipses] == colours(3).tolist()
    for number, ellipse in enumerate(ellipses):
        inside = (
            ellipse.get_patch_transform().inverted().transform(plot.points[plot.labels == number])
        )
        assert 0.85 < (np.hypot(*inside.T) < 1).mean() < 0.96


def test_a_cluster_has_one_colour_everywhere(tree_report):
    result = tree_report[1]

    def faces(collection):
        return [to_hex(colour) for colour in collection.get_facecolor()]

    expected = colours(3)
    points = result.plot("biplot").axes[0].collections[0]
    assert faces(points) == expected[result.overview.biplot.labels].tolist()
    assert faces(result.plot("boxes").axes[0].collections[1]) == expected.tolist()
    bands = result.plot("silhouette").axes[0].collections
    assert [faces(band)[0] for band in bands] == expected.tolist()
    leaves = np.array(faces(result.plot("dendrogram").axes[0].collections[1]))
    sizes = result.overview.tree.profile.sizes
    assert [sizes[leaves == colour].sum() for colour in expected] == result.sizes
    assert len(set(colours(100))) == 100 and (colours(100)[:3] == expected).all()


def test_the_umatrix_is_the_mean_distance_to_neighbours():
    result = gpukm.cluster(shops()[0], method="som", grid=(2, 3))
    nodes = result.fit.centers
    shades = result.plot("umatrix").axes[0].collections[0].get_array()
    assert shades[1] == pytest.approx(np.linalg.norm(nodes[[0, 2, 4]] - nodes[1], axis=1).mean())
    with pytest.raises(ValueError, match="has the plots biplot, umatrix"):
        result.plot("dendrogram")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("k", "options"),
    [
        (1, {"columns": ["sales"], "method": "bisecting"}),
        (2, {"columns": [], "nominal": ["kind"], "method": "single"}),
        (2, {"method": "mixture", "covariance_type": "spherical"}),
    ],
)
def test_degenerate_results_still_draw(k, options):
    result = gpukm.cluster(shops()[0], k, **options)
    assert f"{k} cluster" in repr(result)
    for kind in kinds_for(result):
        assert result.plot(kind)._repr_png_().startswith(b"\x89PNG")
