"""The contract's notion of "the same answer"."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._core.tensors import tensors_in

# Relative to the value, plus the same fraction of the tensor's largest finite magnitude as a floor, because a sum that
# cancels keeps the rounding error of its terms. For the half types it is one rounding.
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-5, torch.float64: 1e-12}
CHUNK = 2**22  # elements that are widened to float64 at a time


@dataclass(frozen=True)
class Difference:
    """Where a tensor first departs from the expected one. A value is None where its tensor has ended."""

    text: str
    index: tuple[int, ...] | None = None
    actual: Any = None
    expected: Any = None


def difference(
    actual: Tensor, expected: Tensor, least_scale: float = 1.0, rounded_once: bool = False
) -> Difference | None:
    """Discrete values must be equal, and floats within the tolerance of `actual`'s type, with NaN in the same places.

    `expected` may be a float64 run of the same inputs. Its largest magnitude counts as at least `least_scale`. If both
    were `rounded_once` from float32 sums, a half type's floor is only that of float32.
    """
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if actual.dtype != expected.dtype and not (actual.is_floating_point() and expected.dtype == torch.float64):
        return Difference(f"has type {actual.dtype}, expected {expected.dtype}")
    shapes = f"has shape {list(actual.shape)}, expected {list(expected.shape)}"
    if actual.dim() != expected.dim() or actual.shape[1:] != expected.shape[1:]:
        return Difference(shapes)
    # A length that depends on the data may differ, and then the rows that both have say where the two parted.
    rows = min(len(actual), len(expected)) if actual.dim() else None
    shared = ... if rows is None else slice(rows)
    wrong = _disagreeing(actual[shared], expected[shared], least_scale, rounded_once)
    count, same_shape = np.count_nonzero(wrong), actual.shape == expected.shape
    if count:
        index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    elif same_shape:
        return None
    elif rows is not None and (actual.numel() or expected.numel()):
        index = (rows,) + (0,) * (actual.dim() - 1)
    else:
        return Difference(shapes)
    got, wanted = (None if index and index[0] >= len(t) else t[index].item() for t in (actual, expected))
    extent = f"differs in {count:,} of {wrong.size:,} elements" if same_shape else shapes
    values = f"{number(got, actual.dtype)}, expected {number(wanted, expected.dtype)}"
    return Difference(f"{extent}; first at {list(index)}: {values}", index, got, wanted)


def assert_same(actual: Any, expected: Any, noun: str = "tensor") -> None:
    """No tensor in `actual` has a `difference` from its partner."""
    results, wanted = tensors_in(actual), tensors_in(expected)
    if len(results) != len(wanted):
        raise AssertionError(f"{len(results)} {noun}s, expected {len(wanted)}")
    if not results and actual != expected:
        raise AssertionError(f"{actual!r}, expected {expected!r}")
    for place, pair in enumerate(zip(results, wanted, strict=True)):
        if found := difference(*pair):
            raise AssertionError(f"{noun} {place} {found.text}")


def number(value: Any, dtype: torch.dtype) -> str:
    """The shortest digits that tell `value` from its neighbours."""
    if value is None:
        return "nothing"
    return str(np.float32(value) if dtype.is_floating_point and dtype != torch.float64 else value)


def largest_magnitude(tensor: Tensor) -> float:
    """Among the finite values; 0 if there are none."""
    parts = tensor.detach().reshape(-1).split(CHUNK) if tensor.numel() else ()
    return max((float(part.nan_to_num(0, 0, 0).abs().max()) for part in parts), default=0.0)


def _disagreeing(actual: Tensor, expected: Tensor, least_scale: float, rounded_once: bool) -> np.ndarray:
    if not actual.is_floating_point():
        return (actual != expected).numpy()
    tolerance, limits = TOLERANCE[actual.dtype], torch.finfo(actual.dtype)
    noise = min(tolerance, TOLERANCE[torch.float32]) if rounded_once else tolerance
    floor = max(noise * max(largest_magnitude(expected), least_scale), limits.smallest_normal * limits.eps)
    parts = zip(actual.reshape(-1).split(CHUNK), expected.reshape(-1).split(CHUNK), strict=True)
    close = [torch.isclose(got.double(), want.double(), tolerance, floor, equal_nan=True) for got, want in parts]
    return (~torch.cat(close)).view(actual.shape).numpy()
