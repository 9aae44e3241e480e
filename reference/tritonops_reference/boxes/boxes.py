"""Single boxes."""

import numpy as np

from tritonops_reference.common.types import Array


def degenerate_boxes(boxes: Array) -> Array:
    """[N, 4] corners to [N] flags. Corners are compared, not subtracted, so no type overflows or rounds."""
    x1, y1, x2, y2 = boxes.T
    return ~np.isfinite(boxes).all(axis=1) | (x2 <= x1) | (y2 <= y1)
