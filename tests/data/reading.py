"""Reading an input back through `Rows`."""

from contextlib import closing

import numpy as np

from gpukm.inputs import open_rows


def opened(X, passes=5, backend="numpy", **options):
    return closing(open_rows(X, 1, passes, backend=backend, **options))


def all_rows(rows):
    """The values of one pass, checking that its chunks say where they start."""
    parts = rows.reduce(
        lambda backend, chunk: [(chunk.start, backend.download_rows(chunk))],
        lambda _, left, right: left + right,
    )
    starts, blocks = zip(*parts, strict=True)
    assert list(starts) == [0, *np.cumsum([len(block) for block in blocks])[:-1]]
    return np.concatenate(blocks)


def read(X, **options):
    with opened(X, **options) as rows:
        return all_rows(rows)


def assert_reads_as(X, expected, **options):
    """Twice, since a second pass starts after the kept chunks, and then by index."""
    indices = np.random.default_rng(0).integers(len(expected), size=50)
    with opened(X, **options) as rows:
        assert (rows.n_rows, rows.n_columns) == expected.shape
        for _ in range(2):
            np.testing.assert_array_equal(all_rows(rows), expected, strict=True)
        for some in (indices, indices[:1]):
            taken = rows.backend.download_rows(rows.take(some))
            np.testing.assert_array_equal(taken, expected[some], strict=True)
