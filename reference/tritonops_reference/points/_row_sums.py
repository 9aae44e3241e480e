"""Rows of a matrix, added up by key."""

import numpy as np

from tritonops_reference.common.types import Array

ELEMENTS = 2**17  # gathered at once, unless one piece has more
PIECE = 64  # a longer run is cut into pieces, whose sums are added up in turn, so that no sum is long


@np.errstate(over="ignore", invalid="ignore")
def sum_rows(out: Array, keys: Array, rows: Array, sources: Array, factors: Array | None = None) -> None:
    """Sets each row of `out` that `keys` name to the sum of its `rows[sources] * factors`.

    NumPy's own sums by key go an element at a time. Here the runs that have one length are summed as one block.
    """
    order = np.argsort(keys.astype(np.min_scalar_type(len(out))), kind="stable")  # narrow types sort faster
    keys, sources = keys[order], sources[order]
    opens = np.flatnonzero(np.diff(keys, prepend=-1))
    places = np.arange(len(keys)) - np.repeat(opens, np.diff(opens, append=len(keys)))
    starts = np.flatnonzero(places % PIECE == 0)
    lengths = np.diff(starts, append=len(keys))
    is_cut = len(starts) > len(opens)
    sums, targets = (
        (np.empty((len(starts), rows.shape[1]), out.dtype), np.arange(len(starts))) if is_cut else (out, keys[starts])
    )
    for length in np.unique(lengths):
        alike, step = np.flatnonzero(lengths == length), max(ELEMENTS // (length * max(rows.shape[1], 1)), 1)
        for pieces in np.split(alike, range(step, len(alike), step)):
            entries = starts[pieces] + np.arange(length)[:, None]
            terms = rows[sources[entries]].astype(out.dtype, copy=False)
            if factors is not None:
                terms *= factors[order[entries], None]
            sums[targets[pieces]] = terms.sum(0)
    if is_cut:
        sum_rows(out, keys[starts], sums, targets)
