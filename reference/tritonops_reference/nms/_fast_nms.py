"""Fast NMS by ProbIoU: a box is dropped if any better one overlaps it, even one that is itself dropped."""

import math

import numpy as np

from tritonops_reference.boxes._gaussians import gaussians_of, probiou
from tritonops_reference.common.types import Array

EPS = 1e-7
BLOCK = 512  # boxes are compared this many with this many


@np.errstate(all="ignore")
def fast_nms(boxes: Array, labels: Array, threshold: float, limit: int) -> Array:
    """The places of the first `limit` survivors among `boxes` [N, 5], which come best first."""
    gaussians, kept = gaussians_of(boxes, boxes.dtype), np.empty(0, np.int64)
    x, y, long, short = gaussians[:4]
    # The IoU is at most exp(-distance² / (4 (long² + long²))), so boxes need be compared only within their reaches.
    # The margins are for EPS and rounding, which break that bound only for tiny or extremely thin boxes.
    reach = 4.1 * (0.01 - math.log(max(threshold, EPS))) * long**2
    reach[(long * short < 0.01) | (long > 1e5 * short)] = np.inf
    for start in range(0, len(boxes), BLOCK):
        standing = np.arange(start, min(start + BLOCK, len(boxes)))
        for first in range(0, start + 1, BLOCK):
            better = np.arange(first, min(first + BLOCK, len(boxes)))[:, None]
            near = (x[better] - x[standing]) ** 2 + (y[better] - y[standing]) ** 2 <= reach[better] + reach[standing]
            row, column = np.nonzero(near & (better < standing) & (labels[better] == labels[standing]))
            iou = probiou(gaussians.at(first + row), gaussians.at(standing[column]), EPS)
            standing = np.delete(standing, column[iou > boxes.dtype.type(threshold)])
        kept = np.concatenate([kept, standing])
        if len(kept) >= limit:
            break
    return kept[:limit]
