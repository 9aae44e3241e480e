"""The checks of boxes beside the same tests in torch."""

from torch import Tensor

import tritonops
from tritonops._cases.inputs import clustered_boxes, spoiled
from tritonops._workloads.workload import Race, Workload


def degenerate_in_torch(boxes: Tensor) -> Tensor:
    return ~boxes.isfinite().all(1) | (boxes[:, 2:] <= boxes[:, :2]).any(1)


def check_each_image(targets: list[Tensor]) -> None:
    """The test that torchvision's detectors apply to their targets; it has no function of its own there."""
    if any((boxes[:, 2:] <= boxes[:, :2]).any() for boxes in targets):
        raise ValueError("a box has no positive width or height")


def _degenerate() -> Race:
    return Race(tritonops.degenerate_boxes, degenerate_in_torch, (spoiled(clustered_boxes(268_569), 0.01),))


def _check() -> Race:
    targets = [clustered_boxes(100, seed) for seed in range(16)]
    return Race(tritonops.check_boxes, check_each_image, (targets,))


WORKLOADS = (
    Workload(
        "degenerate_boxes", "Faster R-CNN R50-FPN", "268,569 decoded anchors", _degenerate, peer="torch", compiled=True
    ),
    Workload("check_boxes", "Faster R-CNN R50-FPN", "16 images of 100 boxes", _check),
)
