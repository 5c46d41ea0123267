"""A pytest plugin that runs scikit-learn's own tests, where they are installed, against gpukm.

A test counts only if it calls gpukm. One that then fails must have a reason in `reasons.py`.
"""

import functools
import re
from collections import Counter
from importlib import import_module

import pytest

import gpukm
from tests.upstream.reasons import BY_ERROR, BY_TEST, SOMETIMES

SCORES = [
    "silhouette_score",
    "silhouette_samples",
    "calinski_harabasz_score",
    "davies_bouldin_score",
]
REBOUND = {
    "sklearn.cluster": [
        "AgglomerativeClustering",
        "BisectingKMeans",
        "KMeans",
        "MiniBatchKMeans",
        "kmeans_plusplus",
    ],
    "sklearn.metrics.cluster": SCORES,
    "sklearn.mixture": ["GaussianMixture"],
}
calls, outcomes, ran, excused = [], Counter(), set(), set()


def noting_calls(function):
    @functools.wraps(function)
    def noted(*args, **kwargs):
        calls.append(function)
        return function(*args, **kwargs)

    return noted


def pytest_configure():
    for module, names in REBOUND.items():
        for name in names:
            ours = getattr(gpukm, name)
            if not isinstance(ours, type):
                ours = noting_calls(ours)
            for method in {"fit", "fit_predict", "partial_fit", "predict"} & set(dir(ours)):
                setattr(ours, method, noting_calls(getattr(ours, method)))
            setattr(import_module(module), name, ours)


def reason_for(item, error):
    for pattern, reason in BY_ERROR.items():
        # pytest.warns hides an error behind its own complaint.
        if re.search(pattern, f"{error}\n{error.__context__}", re.MULTILINE):
            return reason
    excused.add(item.originalname)
    return (BY_TEST | SOMETIMES).get(item.originalname)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "setup":
        calls.clear()
        ran.add(item.originalname)
    elif call.when == "call" and not report.skipped:
        reason = reason_for(item, call.excinfo.value) if report.failed else None
        if not calls and (report.passed or reason):
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, "does not call gpukm")
        elif reason:
            report.outcome, report.wasxfail = "skipped", reason
            outcomes[reason.partition(":")[0]] += 1
        else:
            outcomes[report.outcome] += 1
    return report


def pytest_terminal_summary(terminalreporter):
    for outcome, count in outcomes.most_common():
        terminalreporter.write_line(f"{count:5} {outcome}")
    for name in sorted((BY_TEST.keys() & ran) - excused):  # versions differ in their tests
        terminalreporter.write_line(f"listed, but did not fail: {name}")
