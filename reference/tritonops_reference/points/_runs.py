"""Rows of a matrix, reduced by key. Sorted by key, the entries that share one are a run.

NumPy's own reductions by key go an element at a time. Here the runs that have one length are reduced as one block.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tritonops_reference.common.types import Array

ELEMENTS, MOST_ELEMENTS = 2**16, 2**22  # of a block of several runs, and of one unless a single channel has more
SHORT = 64  # a longer run is summed in float64


class Runs(NamedTuple):
    order: Array  # the entries, by key and then as they came
    starts: Array  # in `order`
    lengths: Array

    def blocks(self, channels: int) -> Iterator[tuple[Array, Array, slice]]:
        """Some runs of one length, their entries as [length, runs], and some channels."""
        alike = runs_of(self.lengths)
        for first, count in zip(alike.starts.tolist(), alike.lengths.tolist(), strict=True):
            length = int(self.lengths[alike.order[first]])
            step, width = max(ELEMENTS // (length * max(channels, 1)), 1), max(MOST_ELEMENTS // length, 1)
            for start in range(first, first + count, step):
                runs = alike.order[start : min(start + step, first + count)]
                entries = self.order[self.starts[runs] + np.arange(length)[:, None]]
                yield from ((runs, entries, slice(channel, channel + width)) for channel in range(0, channels, width))


def runs_of(keys: Array) -> Runs:
    """Of integers that aren't negative."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)) < 2 ** (63 - bits):  # sorting distinct numbers is far quicker than a stable `argsort`
        order = np.sort(keys.astype(np.int64) << bits | np.arange(len(keys))) & (2**bits - 1)
    else:
        order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    return Runs(order, starts, np.diff(starts, append=len(keys)))


def rows_at(rows: Array, indices: Array, channels: slice) -> Array:
    """`take` is the quicker, but would copy all of a matrix that isn't contiguous."""
    part = rows[:, channels]
    return part.take(indices, 0) if part.flags.c_contiguous else part[indices]


@np.errstate(over="ignore", invalid="ignore")
def sum_rows(out: Array, keys: Array, rows: Array, sources: Array, factors: Array | None = None) -> None:
    """Sets each row of `out` that `keys` name to the sum of its `rows[sources] * factors`."""
    for _, entries, channels in runs_of(keys).blocks(rows.shape[1]):
        terms = rows_at(rows, sources[entries], channels).astype(
            np.float64 if len(entries) > SHORT else out.dtype, copy=False
        )
        sums = terms.sum(0) if factors is None else np.einsum("lrc,lr->rc", terms, factors[entries].astype(terms.dtype))
        out[keys[entries[0]], channels] = sums
