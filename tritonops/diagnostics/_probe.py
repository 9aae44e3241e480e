"""The simplest kernel there is: if it fails, so does Triton."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def _double(source, target, count, BLOCK: tl.constexpr) -> None:  # type: ignore[no-untyped-def]  # noqa: ANN001
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, 2 * tl.load(source + places, places < count), places < count)


def doubled(values: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(values)
    _double[(triton.cdiv(len(values), 32),)](values, result, len(values), BLOCK=32)
    return result
