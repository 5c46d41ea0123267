"""`merge_closest`, compiled: in Python, each of its steps costs more than the search itself."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload_method

from gpukm.backends.cpu.jit import kernel
from gpukm.backends.cpu.trees import layout, search
from gpukm.backends.plain_trees import merge_closest


class Compiled(NamedTuple):
    """Has the methods `nearest_one` and `merge_one`, inside kernels."""

    tree: layout.Index
    sizes: np.ndarray
    rows: np.ndarray
    sums: np.ndarray


@overload_method(types.NamedTuple, "nearest_one", jit_options={"_nrt": False})
def _nearest_one(clusters: Any, slot: Any) -> Any:
    def nearest_one(clusters: Any, slot: Any) -> Any:
        tree, _, rows, sums = clusters
        return search.descend(tree, slot, np.inf, np.intp(-1), rows, np.intp(0), sums)[:2]

    return nearest_one if clusters.instance_class is Compiled else None


@overload_method(types.NamedTuple, "merge_one", jit_options={"_nrt": False})
def _merge_one(clusters: Any, kept: Any, absorbed: Any) -> Any:
    def merge_one(clusters: Any, kept: Any, absorbed: Any) -> Any:
        layout.merge_pair(clusters.tree, clusters.sizes, np.bool_(0), kept, absorbed, np.bool_(1))

    return merge_one if clusters.instance_class is Compiled else None


merge_some = kernel(merge_closest, allocates=True, home=__file__)
