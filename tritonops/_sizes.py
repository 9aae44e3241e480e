"""Questions about sizes that may be symbolic. Under compilation or export they never restrict a size's range."""

from typing import Any

import torch


def surely(condition: Any) -> bool:
    """Whether `condition` holds for every value that its sizes may take."""
    if not torch.compiler.is_compiling():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # it imports SymPy

    return statically_known_true(condition)


def exceeds(name: str, size: Any, limit: int) -> bool:
    """Whether `size` is past `limit`. Where that isn't known yet it says no, and the graph checks when it runs."""
    if not torch.compiler.is_compiling():
        return bool(size > limit)
    if not surely(size <= limit) and not surely(size > limit):
        torch.ops.aten._assert_scalar.default(size <= limit, f"{name} is past its limit of {limit}")
    return surely(size > limit)


def differ(size: Any, other: Any) -> bool:
    """Whether two sizes differ. Where one depends on the data it says no, and the graph checks when it runs."""
    if not torch.compiler.is_compiling():
        return bool(size != other)
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    if guard_or_false(size != other):
        return True
    torch._check(size == other)
    return False
