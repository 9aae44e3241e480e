"""Rows of a matrix, reduced by key. Sorted by key, the entries that share one are a run.

NumPy's own reductions by key go an element at a time. Here the runs that have one length are reduced as one block.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tritonops_reference.common.types import Array

ELEMENTS, MOST_ELEMENTS = 2**16, 2**22  # of a block of several runs, and of one unless a single channel has more


class Runs(NamedTuple):
    order: Array  # the entries, by key and then as they came
    starts: Array  # in `order`
    lengths: Array

    def blocks(self, channels: int) -> Iterator[tuple[Array, Array, slice]]:
        """Some runs of one length, their entries as [runs, length], and some channels."""
        alike = runs_of(self.lengths)
        for first, count in zip(alike.starts.tolist(), alike.lengths.tolist(), strict=True):
            length = int(self.lengths[alike.order[first]])
            step, width = max(ELEMENTS // (length * max(channels, 1)), 1), max(MOST_ELEMENTS // length, 1)
            for start in range(first, first + count, step):
                runs = alike.order[start : min(start + step, first + count)]
                entries = self.order.take(self.starts.take(runs)[:, None] + np.arange(length))
                yield from ((runs, entries, slice(channel, channel + width)) for channel in range(0, channels, width))


def runs_of(keys: Array) -> Runs:
    """Of integers that aren't negative."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)) < 2 ** (63 - bits):  # sorting distinct numbers is far quicker than a stable `argsort`
        order = np.left_shift(keys, bits, dtype=np.int64)
        order |= np.arange(len(keys))
        order.sort()
        keys = order >> bits
        order &= 2**bits - 1
    else:
        keys = keys[order := np.argsort(keys, kind="stable")]
    is_edge = np.ones(len(keys) + 1, bool)
    is_edge[1:-1] = keys[1:] != keys[:-1]
    edges = np.flatnonzero(is_edge)
    return Runs(order, edges[:-1], np.diff(edges))


def rows_at(rows: Array, indices: Array, channels: slice) -> Array:
    """`take` is the quicker, but would copy all of a matrix that isn't contiguous."""
    part = rows[:, channels]
    return part.take(indices, 0) if part.flags.c_contiguous else part[indices]
