"""Part-A2's second stage, which pools one cloud at a time."""

from tritonops._cases.points.roiaware_pool import pooling
from tritonops._cases.points.scenes import street
from tritonops._workloads.workload import Workload, alone


def _workload(model: str | None, points: int, channels: int, side: int, mode: str) -> Workload:
    size = f"{mode} of {points:,} x {channels} in 128 boxes of {side**3:,} cells"
    return alone(
        "roiaware_pool3d", model, size, lambda: pooling(street, points, 128, channels, side, 128, mode).values(), (2,)
    )


WORKLOADS = (
    _workload("Part-A2", 16_000, 16, 14, "max"),
    _workload("Part-A2", 16_000, 4, 14, "avg"),
    _workload(None, 160_000, 16, 14, "max"),
)
