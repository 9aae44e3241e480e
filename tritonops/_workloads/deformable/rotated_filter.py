"""S2ANet's turned filters."""

from tritonops._cases.deformable.rotated_filter import filters
from tritonops._workloads.workload import alone

WORKLOADS = (
    alone(
        "active_rotated_filter",
        "S2ANet",
        "32 x 256 x 3 x 3, 8 rotations",
        lambda: filters((32, 256, 1, 3, 3), 8).values(),
        (0,),
    ),
)
