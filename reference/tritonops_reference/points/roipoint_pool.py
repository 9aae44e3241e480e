"""The first points in each box, with their features. A box with too few goes through them again."""

import numpy as np

from tritonops_reference.common.types import Array
from tritonops_reference.points._members import members_of


@np.errstate(over="ignore")
def roipoint_pool3d(points: Array, features: Array, boxes: Array, samples: int) -> tuple[Array, Array]:
    pooled = np.zeros((*boxes.shape[:2], samples, 3 + features.shape[2]), features.dtype)
    empty = np.ones(boxes.shape[:2], np.int32)
    for cloud in range(len(points)):
        rows = np.concatenate([points[cloud].astype(features.dtype), features[cloud]], 1)
        for box, (_, members, _) in enumerate(members_of(boxes[cloud], points[cloud])):
            if len(members):
                pooled[cloud, box], empty[cloud, box] = rows[members[np.arange(samples) % len(members)]], 0
    return pooled, empty
