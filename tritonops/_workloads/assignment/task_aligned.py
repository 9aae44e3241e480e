"""YOLO's assigner."""

from functools import partial

import tritonops
from tritonops._cases.assignment.task_aligned import dense_head
from tritonops._workloads.workload import Race, Workload


def _task_aligned(objects: int) -> Race:
    return Race(tritonops.task_aligned_assign, None, [*dense_head(16, 640, objects, 80).values()])


_Assigner = partial(Workload, "task_aligned_assign", "YOLO11", peer=None)


WORKLOADS = (
    _Assigner("16 images x 8,400 anchors x 30 objects", partial(_task_aligned, 30)),
    _Assigner("16 images x 8,400 anchors x 300 objects", partial(_task_aligned, 300), slow=True),
)
