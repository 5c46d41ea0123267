"""Groups of nearby centres, which distance bounds can rule out together."""

import numpy as np


def arrange_centers(centers: np.ndarray, members: np.ndarray, size: int) -> np.ndarray:
    """Order the centres so that each run of `size` is compact: halve along the longest axis."""
    if len(members) <= size:
        return members
    points = centers[members] - centers[members].mean(axis=0)
    points /= max(np.abs(points).max(), 1e-300)
    along = np.einsum("ij,j", points, points[np.einsum("ij,ij->i", points, points).argmax()])
    for _ in range(2):
        along = np.einsum("ij,j", points, np.einsum("i,ij", along, points))
    members = members[along.argsort(kind="stable")]
    half = -(-len(members) // size) // 2 * size
    return np.concatenate(
        [arrange_centers(centers, part, size) for part in np.split(members, [half])]
    )
