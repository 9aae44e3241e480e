"""Results whose length is known only after the kernel has run."""

from torch import Tensor

SLACK = 8  # a result may hold this many times its own bytes, which saves the usual call a copy


def shortened(buffer: Tensor, length: int) -> Tensor:
    """The first `length` elements of a vector that nothing else uses."""
    return buffer.resize_(length) if buffer.shape[0] <= SLACK * length else buffer.narrow_copy(0, 0, length)
