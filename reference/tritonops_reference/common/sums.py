"""Adding weighted rows to the rows of a table, which is how a gather's gradient goes back."""

import numpy as np

from tritonops_reference.common.types import Array

SHORT_SUM = 128  # longer sums are taken in float64
BATCH_VALUES = 1 << 17  # values gathered at once, unless one target has more: they stay in the cache


def for_summing(terms: Array) -> Array:
    """In a type that can add up the last axis."""
    return terms.astype(np.float64) if terms.shape[-1] > SHORT_SUM else terms


def add_rows(table: Array, targets: Array, weights: Array, rows: Array, sources: Array) -> None:
    """`table[targets[i]] += weights[i] * rows[sources[i]]` for every i, in an order that repeats.

    `np.add.at` takes several times as long. Here the targets that get equally many rows share one matrix product.
    """
    if not len(targets) or not table.shape[1]:
        return
    bits = len(targets).bit_length()
    keys = np.left_shift(targets, bits, dtype=np.int64)
    keys |= np.arange(len(keys))
    keys.sort()  # far quicker than a stable argsort
    targets = keys >> bits
    edges = np.flatnonzero(np.concatenate([[True], targets[1:] != targets[:-1], [True]]))
    starts, counts = edges[:-1], np.diff(edges)
    by_count = np.argsort(counts.astype(np.min_scalar_type(counts.max())), kind="stable")
    for alike in np.split(by_count, np.flatnonzero(np.diff(counts[by_count])) + 1):
        count = counts[alike[0]]
        step = max(BATCH_VALUES // (count * table.shape[1]), 1)
        for first in range(0, len(alike), step):
            firsts = starts[alike[first : first + step]]
            terms = keys.take(firsts[:, None] + np.arange(count)) & (1 << bits) - 1
            sums = for_summing(weights.take(terms))[:, None] @ rows.take(sources.take(terms), 0)
            table[targets.take(firsts)] += sums[:, 0]
