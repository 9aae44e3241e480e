"""The simplest kernels there are: if they fail, so does Triton."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def _double(source, target, count, BLOCK: tl.constexpr) -> None:  # type: ignore[no-untyped-def]  # noqa: ANN001
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, 2 * tl.load(source + places, places < count), places < count)


def doubled(values: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(values)
    _double[(triton.cdiv(len(values), 32),)](values, result, len(values), BLOCK=32, enable_fp_fusion=False)
    return result


@triton.jit
def _sum_twice(source, target) -> None:  # type: ignore[no-untyped-def]  # noqa: ANN001
    values = tl.load(source + tl.arange(0, 2))
    tl.store(target, tl.sum(values) + tl.sum(values))


def nested_calls_work() -> bool:
    """In the interpreter. `tl.sum` is a Triton function itself."""
    result = torch.zeros(1, dtype=torch.float32, device="cpu")
    _sum_twice[(1,)](torch.ones(2, dtype=torch.float32, device="cpu"), result)
    return result.item() == 4
