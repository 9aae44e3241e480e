"""The task-aligned assigner, upright or rotated. The parameters keep Ultralytics' names."""

from typing import Any

from torch import Tensor
from ultralytics.utils import tal

from tritonops.compat._engine import is_stock
from tritonops.ops.task_aligned import task_aligned_assign


def forward(
    self: Any, pd_scores: Tensor, pd_bboxes: Tensor, anc_points: Tensor, gt_labels: Tensor, gt_bboxes: Tensor,
    mask_gt: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    options = {name: getattr(self, name) for name in ("topk", "topk2", "alpha", "beta", "eps")}
    tensors = pd_scores, pd_bboxes, anc_points, gt_labels, gt_bboxes, mask_gt
    return tuple(task_aligned_assign(*tensors, min_side=self.stride_val, **options))


def applies(
    numbers: int, self: Any, pd_scores: Tensor, pd_bboxes: Tensor, anc_points: Tensor, gt_labels: Tensor,
    gt_bboxes: Tensor, mask_gt: Tensor, **extra: Any,
) -> bool:  # fmt: skip
    """A subclass's `forward` may read the sizes that the original notes. Without objects that one only fills."""
    kind = tal.TaskAlignedAssigner if numbers == 4 else tal.RotatedTaskAlignedAssigner
    return (
        is_stock(self, kind, "forward")
        and not extra
        and gt_bboxes.shape[1] > 0
        and gt_bboxes.shape[2] == numbers
        and pd_scores.shape[2] == self.num_classes
    )
