"""The points that each box holds."""

from collections.abc import Iterator

import numpy as np

from tritonops_reference.boxes.solids import Solids, holds, offsets_in, solids_of
from tritonops_reference.common.types import Array
from tritonops_reference.points._clouds import planes_of


def members_of(boxes: Array, points: Array, margin: float = 0.0) -> Iterator[tuple[Solids, Array, Array]]:
    """For each of the boxes [M, 7] in turn: the box, the indices of its points, and their offsets [3, K] in it."""
    planes = planes_of(points, boxes)
    with np.errstate(all="ignore"):
        solids = solids_of(boxes, planes.dtype)
    for number in range(len(boxes)):
        box = solids.take(np.array([number]))
        with np.errstate(all="ignore"):
            offsets = offsets_in(box, planes)
            members = np.flatnonzero(holds(box, offsets, margin))
        yield box, members, np.stack([axis[members] for axis in offsets])
