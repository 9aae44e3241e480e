"""Where Triton's interpreter would give another answer than the compiled kernel."""

from typing import Any

import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

_cast = InterpreterBuilder.cast_impl


def mend_interpreter() -> None:
    InterpreterBuilder.cast_impl = _cast_through_float32


def _cast_through_float32(builder: InterpreterBuilder, value: Any, target: tl.dtype) -> Any:
    """It converts bfloat16 only to and from float32, and for any other type takes its bits for an integer."""
    if (value.dtype.scalar == tl.bfloat16) != (target.scalar == tl.bfloat16):
        value = _cast(builder, value, tl.float32)
    return _cast(builder, value, target)
