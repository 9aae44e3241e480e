"""Questions about sizes that may be symbolic. They never narrow the range of an exported or data-dependent size."""

from typing import Any

import torch
from torch.compiler import is_compiling

from tritonops._core.torch_private import assert_later, assert_of_sizes


def unusual(condition: Any, what: str) -> bool:
    """Whether `condition`, such as a size past its limit, holds.

    Where that isn't known yet the answer is no, and the graph fails with `what` if it turns out to hold.
    """
    if not is_compiling():
        return bool(condition)
    from torch.fx.experimental import symbolic_shapes as shapes  # it imports SymPy

    if torch.compiler.is_exporting():
        surely, possibly = shapes.statically_known_true(condition), not shapes.statically_known_false(condition)
    else:  # torch.compile can compile again for another answer
        surely, possibly = shapes.guard_or_false(condition), shapes.guard_or_true(condition)
    if possibly and not surely:
        # An assertion on the size itself would narrow its range.
        holds = torch.scalar_tensor(condition, dtype=torch.bool, device="cpu")
        assert_later(~holds, f"this graph can't take {what}")
    return surely


def differ(size: Any, other: Any) -> bool:
    """Whether two sizes differ. Where one depends on the data the answer is no, and the graph checks when it runs."""
    if not is_compiling():
        return bool(size != other)
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    if guard_or_false(size != other):
        return True
    assert_of_sizes(size == other)
    return False
