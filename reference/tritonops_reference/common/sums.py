"""Adding up rows by key, which is how a gather's gradient goes back. The order repeats."""

import numpy as np

from tritonops_reference.common.runs import rows_at, runs_of
from tritonops_reference.common.types import Array

# Longer sums are taken in float64: those of a matrix product, and those that go a term at a time.
SHORT_SUM, SHORT_RUN = 128, 64


def for_summing(terms: Array) -> Array:
    """In a type that can add up the last axis."""
    return terms.astype(np.float64) if terms.shape[-1] > SHORT_SUM else terms


def add_rows(table: Array, targets: Array, weights: Array, rows: Array, sources: Array) -> None:
    """`table[targets[i]] += weights[i] * rows[sources[i]]` for every i. `np.add.at` takes several times as long."""
    for _, entries, channels in runs_of(targets).blocks(table.shape[1]):
        sums = for_summing(weights.take(entries))[:, None] @ rows_at(rows, sources.take(entries), channels)
        table[targets.take(entries[:, 0]), channels] += sums[:, 0]


@np.errstate(over="ignore", invalid="ignore")
def sum_rows(out: Array, keys: Array, rows: Array, sources: Array, factors: Array | None = None) -> None:
    """Sets each row of `out` that `keys` name to the sum of its `rows[sources] * factors`."""
    for _, by_run, channels in runs_of(keys).blocks(rows.shape[1]):
        entries = by_run.T.copy()  # NumPy is slow along a short last axis
        dtype = np.float64 if len(entries) > SHORT_RUN else out.dtype
        terms = rows_at(rows, sources[entries], channels).astype(dtype, copy=False)
        sums = terms.sum(0) if factors is None else np.einsum("lrc,lr->rc", terms, factors[entries].astype(dtype))
        out[keys[entries[0]], channels] = sums
