"""Where Triton's interpreter gives another answer than the compiled kernel.

Each fault has a small kernel that shows it. A mend reaches into Triton, so it is made only where that kernel fails, and
kept only if the kernel then passes.
"""

import contextlib
import functools
import pkgutil
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl


@triton.jit
def _convert(source, target) -> None:
    tl.store(target, tl.load(source).to(target.dtype.element_ty))


def converts_bfloat16() -> bool:
    for other in torch.float16, torch.float64, torch.int32:
        for source, target in (torch.bfloat16, other), (other, torch.bfloat16):
            result = torch.zeros(1, dtype=target, device="cpu")
            _convert[(1,)](torch.full((1,), 3, dtype=source, device="cpu"), result)
            if result.item() != 3:
                return False
    return True


def _cast_through_float32(builder: Any) -> dict[str, Any]:
    """It converts bfloat16 only to and from float32, and for any other type takes its bits for an integer."""
    original = builder.cast_impl

    def cast(self: Any, value: Any, target: tl.dtype) -> Any:
        if (value.dtype.scalar == tl.bfloat16) != (target.scalar == tl.bfloat16):
            value = original(self, value, tl.float32)
        return original(self, value, target)

    return {"cast_impl": cast}


@triton.jit
def _mark_if_positive(source, target) -> None:
    lane = tl.arange(0, 2)
    tl.store(target + lane, 1, tl.program_id(0) == 0)
    tl.store(target + lane, 2, (tl.load(source) > 0) & (lane == 1))


def masks_by_scalars() -> bool:
    result = torch.zeros(2, dtype=torch.int32, device="cpu")
    _mark_if_positive[(1,)](torch.ones(1, dtype=torch.float32, device="cpu"), result)
    return result.tolist() == [1, 2]


def _compare_to_booleans(builder: Any) -> dict[str, Any]:
    """It gives a comparison the type of its operands, which a scalar then keeps when it is spread over a block."""

    def typed(original: Callable[..., Any]) -> Callable[..., Any]:
        def compare(self: Any, left: Any, right: Any) -> Any:
            result = original(self, left, right)
            result.dtype = tl.int1
            return result

        return compare

    names = [name for name in dir(builder) if name.startswith(("create_icmp", "create_fcmp"))]
    return {name: typed(getattr(builder, name)) for name in names}


def _passes(probe: Callable[[], bool]) -> bool:
    try:
        return probe()
    except Exception:
        return False


def _mended(probe: Callable[[], bool], mend: Callable[[Any], dict[str, Any]]) -> bool:
    if _passes(probe):
        return True
    with contextlib.suppress(Exception), contextlib.ExitStack() as undo:
        builder = pkgutil.resolve_name("triton.runtime.interpreter:InterpreterBuilder")
        undo.enter_context(mock.patch.multiple(builder, **mend(builder)))
        if probe():
            undo.pop_all()
            return True
    return False


@functools.cache
def mend_interpreter() -> frozenset[torch.dtype]:
    """Returns the types on which it would still be wrong without an error."""
    _mended(masks_by_scalars, _compare_to_booleans)
    return frozenset(() if _mended(converts_bfloat16, _cast_through_float32) else (torch.bfloat16,))
