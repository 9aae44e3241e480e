"""The linear assignment problem."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from tritonops._core.checks import check_tensor, checked_flag, checked_host_values, detached
from tritonops._core.dtypes import INTEGERS, NUMBERS
from tritonops._core.sizes import unusual
from tritonops._core.wrapper import operator

Counts = Tensor | Sequence[int]
_COST_TYPES = (*NUMBERS, torch.bool)


def linear_sum_assignment(
    cost: Any = None,
    maximize: bool = False,
    *,
    row_counts: Counts | None = None,
    column_counts: Counts | None = None,
    cost_matrix: Any = None,
) -> tuple[Any, Any]:
    """SciPy's function for a batch of matrices. It runs on their device, with no host sync.

    An entry that isn't finite is a forbidden pair. The result has as many pairs as possible, and among such
    assignments the least total, reckoned in float64.

    A side must be under 2**30. float64 costs are scaled by 2**-64, so that the largest can be added, and those under
    2**-958 lose bits. A count out of range is refused in a list or an array, but clamped in a tensor, since reading it
    would be a sync.

    Args:
        cost: `[..., R, C]`. If it is an array or a nested list, the results are arrays, as SciPy's are.
        maximize: find the greatest total instead.
        row_counts: for each matrix, how many of its first rows take part: integers that broadcast to `[...]`.
        column_counts: likewise for the columns.
        cost_matrix: SciPy's name for `cost`.

    Returns:
        int64 rows and columns, each `[..., min(R, C)]`: the pairs by rising row, and then -1.
    """
    if (cost is None) == (cost_matrix is None):
        raise TypeError("linear_sum_assignment takes either cost or cost_matrix")
    cost = cost_matrix if cost is None else cost
    if not isinstance(cost, Tensor):
        pairs = linear_sum_assignment(_as_tensor(cost), maximize, row_counts=row_counts, column_counts=column_counts)
        return pairs[0].numpy(), pairs[1].numpy()
    check_tensor("cost", cost, ..., "R", "C", dtypes=_COST_TYPES)
    *batch, rows, columns = cost.shape
    check_sides("cost", rows, columns)
    if row_counts is not None:
        row_counts = checked_counts("row_counts", row_counts, batch, rows, cost.device)
    if column_counts is not None:
        column_counts = checked_counts("column_counts", column_counts, batch, columns, cost.device)
    return _linear_sum_assignment(detached(cost), row_counts, column_counts, checked_flag("maximize", maximize))


def _as_tensor(cost: Any) -> Tensor:
    try:
        return torch.from_numpy(np.asarray(cost).astype(np.float64, order="C", casting="same_kind"))
    except (TypeError, ValueError) as error:
        raise TypeError(f"cost must be a tensor, an array or a nested list of real numbers ({error})") from None


def check_sides(name: str, rows: int, columns: int) -> None:
    if unusual((rows >= 2**30) | (columns >= 2**30), "2**30 things to assign"):
        raise ValueError(f"{name} must have fewer than 2**30 things to assign on each side, got {rows} x {columns}")


def checked_counts(name: str, value: Any, batch: Sequence[int], most: int, device: torch.device) -> Tensor:
    """Of shape `batch`. A tensor's values can't be read without a sync, so the operators clamp them to [0, most]."""
    if not isinstance(value, Tensor) and not is_compiling():
        _check_host_counts(name, value, most)
    if not isinstance(value, Tensor) or value.device != device:
        value = checked_host_values(name, value, torch.int64, device)
    check_tensor(name, value, ..., dtypes=INTEGERS)
    shape = value.shape
    pairs = zip(reversed(shape), reversed(batch), strict=False)
    wrong = (unusual((size != wanted) & (size != 1), f"{name} that don't broadcast") for size, wanted in pairs)
    if len(shape) > len(batch) or any(wrong):
        raise ValueError(f"{name} must broadcast to shape {list(batch)}, got {list(shape)}")
    return value if not is_compiling() and list(shape) == batch else value.expand(batch)


def _check_host_counts(name: str, value: Any, most: int) -> None:
    value = value.tolist() if hasattr(value, "__array__") and not isinstance(value, Tensor) else value
    if isinstance(value, list | tuple | range):
        for item in value:
            _check_host_counts(name, item, most)
    elif not isinstance(value, int | Tensor):
        raise TypeError(f"{name} must hold integers, got {type(value).__name__}")
    elif isinstance(value, int) and not 0 <= value <= most:
        raise ValueError(f"{name} must be in [0, {most}], got {value}")


@operator("assignment.linear_assignment", "* _ _, *, *")
def _linear_sum_assignment(
    cost: Tensor, row_counts: Tensor | None, column_counts: Tensor | None, maximize: bool
) -> tuple[Tensor, Tensor]:
    shape = (*cost.shape[:-2], torch.sym_min(*cost.shape[-2:]))
    return cost.new_empty(shape, dtype=torch.int64), cost.new_empty(shape, dtype=torch.int64)
