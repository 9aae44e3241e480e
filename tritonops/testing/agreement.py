"""The contract's notion of "the same answer"."""

from typing import Any

import torch

from tritonops.testing.table import tensors_in

# Relative to the value, plus the same fraction of the tensor's largest finite magnitude (at least 1) as a floor,
# because a sum that cancels keeps the rounding error of its terms. For the half types it is one rounding.
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-5, torch.float64: 1e-12}


def assert_same(actual: Any, expected: Any) -> None:
    """Discrete results must be equal, and floats within the tolerance of `actual`'s type, with NaN in the same places.

    `expected` may be a float64 run of the same inputs.
    """
    results, wanted = tensors_in(actual), tensors_in(expected)
    assert len(results) == len(wanted), f"{len(results)} tensors, expected {len(wanted)}"
    if not results:
        assert actual == expected, f"{actual!r}, expected {expected!r}"
    for got, want in zip(results, wanted, strict=True):
        got, want = got.detach().cpu(), want.detach().cpu()
        if not got.is_floating_point():
            torch.testing.assert_close(got, want, rtol=0, atol=0)
            continue
        assert want.dtype in (got.dtype, torch.float64), f"type {got.dtype}, expected {want.dtype}"
        scale = float(want.nan_to_num(0, 0, 0).abs().max().clamp(min=1)) if want.numel() else 1
        tolerance = TOLERANCE[got.dtype]
        torch.testing.assert_close(got.double(), want.double(), rtol=tolerance, atol=tolerance * scale, equal_nan=True)
