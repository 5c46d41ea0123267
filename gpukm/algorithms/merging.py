"""The orders in which to find the merges of a greedy tree."""

import numpy as np

from gpukm.protocols import Backend
from gpukm.protocols.trees import Clusters, Distances, Groups, Merges

_SEARCHES_PER_MERGE = 3  # a round's searches, for each merge of the round before
_EFFORT_PER_STEP = 6  # searches that rounds may spend for each point and each merge
_VISITS_PER_SEARCH = 128  # a round's look at this many clusters costs about one search
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # odd, so that distinct slots get distinct priorities


def join(parts: list[Merges]) -> Merges:
    return Merges(*map(np.concatenate, zip(*parts, strict=True)))


def _in_order_of_cost(parts: list[Merges]) -> Merges:
    merges = join(parts)
    order = np.argsort(merges.costs, kind="stable")
    return Merges(*(field[order] for field in merges))


def merge_reciprocal(clusters: Clusters, n: int) -> Merges:
    """Merge all reciprocal nearest pairs, round by round.

    This needs a reducible linkage: a union is never nearer than the nearer of its parts. A
    cluster's neighbour then stands until one of the two merges, and its cost remains a lower bound.
    Where rounds merge too few to pay for themselves, neighbour chains take over for a while.
    """
    alive = stale = np.arange(n)
    settled = alive[:0]
    neighbors, bounds, formed_at = np.zeros(n, np.int64), np.zeros(n), np.zeros(n)
    is_alive, is_stale, claims = np.ones(n, bool), np.ones(n, bool), np.zeros(n, np.uint64)
    parts, budget, effort = [], n, 0.0
    while len(alive) > 1:
        if effort > _EFFORT_PER_STEP * (2 * n - len(alive)):
            merges = _follow_chains(clusters, alive, formed_at)
        else:
            if len(stale) > budget:
                stale = _most_wanted(stale, neighbors[settled], bounds, budget)
            neighbors[stale], bounds[stale] = clusters.nearest(stale)
            is_stale[stale] = False
            merges = _reciprocal_pairs(np.append(settled, stale), neighbors, bounds, claims)
            clusters.merge(merges.left, merges.right)
            # Rounding must not sort a merge before those that made its parts.
            floor = np.maximum(formed_at[merges.left], formed_at[merges.right])
            formed_at[merges.left] = np.maximum(merges.costs, floor, out=merges.costs)
            effort += len(stale) + len(alive) / _VISITS_PER_SEARCH
        parts.append(merges)
        changed = np.zeros(n, bool)
        changed[merges.left] = changed[merges.right] = True
        is_alive[merges.right] = False
        alive = alive[is_alive[alive]]
        is_stale[alive] = lost = is_stale[alive] | changed[alive] | changed[neighbors[alive]]
        stale, settled = alive[lost], alive[~lost]
        budget = max(_SEARCHES_PER_MERGE * len(merges.left), len(alive) // 32, 64)
    return _in_order_of_cost(parts)


def _most_wanted(
    stale: np.ndarray, chosen: np.ndarray, bounds: np.ndarray, count: int
) -> np.ndarray:
    """Those that are another's neighbour, then the closest. The rest would soon be stale again."""
    keys = bounds.copy()
    keys[chosen] = -1
    return stale[np.argsort(keys[stale], kind="stable")[:count]]


def _reciprocal_pairs(
    settled: np.ndarray, neighbors: np.ndarray, bounds: np.ndarray, claims: np.ndarray
) -> Merges:
    """Disjoint pairs in which neither has anything nearer."""
    left = settled[bounds[settled] <= bounds[neighbors[settled]]]
    right = neighbors[left]
    # Ties let pairs overlap. Scrambled priorities keep a fixed share of any run of them.
    priorities = left.astype(np.uint64) * _SCRAMBLE
    claims[right] = 0
    claims[left] = priorities
    np.maximum.at(claims, right, priorities)
    won = (claims[left] == priorities) & (claims[right] == priorities)
    left, right = left[won], right[won]
    return Merges(np.minimum(left, right), np.maximum(left, right), bounds[left])


def _follow_chains(clusters: Clusters, alive: np.ndarray, formed_at: np.ndarray) -> Merges:
    """Merge away an eighth of the clusters, by walking from neighbour to neighbour.

    That takes three searches a merge on any data, which keeps hubs and chains quadratic.
    """
    merges: list[tuple[int, int, float]] = []
    chain = {int(alive[0]): np.inf}  # each cluster, and the cost of the link that led to it
    while len(merges) <= len(alive) // 8:
        tip = next(reversed(chain))
        neighbor, cost = clusters.nearest_one(tip)
        if cost < chain[tip] and neighbor not in chain:
            chain[neighbor] = cost
            continue
        _, cost = chain.popitem()
        kept, absorbed = sorted((tip, chain.popitem()[0]))
        clusters.merge_one(kept, absorbed)
        formed_at[kept] = cost = max(cost, formed_at[kept], formed_at[absorbed])
        merges.append((kept, absorbed, cost))
        chain = chain or {kept: np.inf}
    return Merges(*map(np.array, zip(*merges, strict=True)))


def merge_spanning(groups: Groups, n: int) -> Merges:
    """Borůvka's rounds: each group takes its shortest edge out, which at least halves them."""
    labels, n_groups = np.arange(n), n
    neighbors, bounds = np.full(n, -1), np.zeros(n)  # a bound is exact where there is a neighbour
    parts = []
    while n_groups > 1:
        groups.regroup(labels)
        neighbors[labels[neighbors] == labels] = -1
        shortest = np.full(n_groups, np.inf)
        np.minimum.at(shortest, labels[neighbors >= 0], bounds[neighbors >= 0])
        shortest[np.bincount(labels).argmax()] = -1  # the largest can wait for the others to come
        for stride in (256, 16, 1):  # a sample first, whose edges spare most other searches
            sample = slice(0, n, stride)
            hopeful = (neighbors[sample] < 0) & (bounds[sample] < shortest[labels[sample]])
            asking = stride * np.flatnonzero(hopeful)
            found = groups.nearest_outside(asking, shortest[labels[asking]])
            neighbors[asking], bounds[asking] = found
            np.minimum.at(shortest, labels[asking], found.costs)
        exits = np.full(n_groups, -1)
        candidates = np.flatnonzero((neighbors >= 0) & (bounds == shortest[labels]))
        np.maximum.at(exits, labels[candidates], candidates)
        own = np.arange(n_groups)
        roots = _cycle_roots(np.where(exits < 0, own, labels[neighbors[exits]]))
        exits = exits[roots != own]  # the edges of a cycle are equally long, so any one can go
        parts.append(Merges(exits, neighbors[exits], bounds[exits]))
        labels, n_groups = (np.cumsum(roots == own) - 1)[roots][labels], n_groups - len(exits)
    return _in_order_of_cost(parts)


def _cycle_roots(successors: np.ndarray) -> np.ndarray:
    """For each node, the lowest node of the cycle that its successors lead into."""
    lowest, ahead = np.arange(len(successors)), successors
    while True:
        lowest = np.minimum(lowest, lowest[ahead])
        ahead = ahead[ahead]
        roots = lowest[ahead]
        if np.array_equal(roots, roots[successors]):
            return roots


def merge_outward(backend: Backend, given: Distances) -> Merges:
    """Prim's walk, for single linkage of given distances: it reads each once and copies none.

    A point is joined to the one reached just before it. Every edge since that of its true neighbour
    is no longer than its own, so those two are in one cluster by then.
    """
    reached, costs = backend.walk_outward(given)
    return _in_order_of_cost([Merges(reached[:-1], reached[1:], costs.clip(0))])
