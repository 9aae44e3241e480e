"""ProbIoU beside Ultralytics' own."""

from typing import Any

import tritonops
from tritonops._cases.boxes.rotated_inputs import rotated_boxes
from tritonops._core.tensors import tensors_in
from tritonops._workloads.peers import Library
from tritonops._workloads.workload import Race, Workload


def close_in_float32(ours: Any, theirs: Any) -> None:
    """The peer's root magnifies its rounding where boxes nearly coincide."""
    for mine, other in zip(tensors_in(ours), tensors_in(theirs), strict=True):
        assert (mine - other).norm() <= 1e-3 * other.norm(), "the results differ by more than 0.1%"


def _probiou() -> Race:
    boxes = rotated_boxes(21_604, size=(1024, 1024)).split([100, 21_504])
    return Race(tritonops.probiou, Library("ultralytics.utils.metrics").batch_probiou, boxes, agree=close_in_float32)


# The peer's backward pass reads the matrices that its forward pass kept. Ours keeps none, and computes them again.
WORKLOADS = (
    Workload(
        "probiou", "YOLOv8 OBB", "100 objects x 21,504 anchors", _probiou, wrt=(0,), peer="Ultralytics", cpu_bound=3
    ),
)
