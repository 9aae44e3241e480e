"""The task-aligned assigner, upright or rotated. The parameters keep Ultralytics' names."""

from typing import Any

import torch
import ultralytics
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.ops.task_aligned import task_aligned_assign
from tritonops.patches._engine import is_stock

_VERDICT = "tritonops_is_ordinary"


def forward(
    self: Any, pd_scores: Tensor, pd_bboxes: Tensor, anc_points: Tensor, gt_labels: Tensor, gt_bboxes: Tensor,
    mask_gt: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    return _assigned(self, pd_scores, pd_bboxes, anc_points, gt_labels, gt_bboxes, mask_gt, min_side=self.stride_val)


def growing_the_smallest(self: Any, **tensors: Tensor) -> tuple[Tensor, ...]:
    """Before 8.4.128, only a side under the first stride counted as the second."""
    return _assigned(self, **tensors, min_side=self.stride[:2][-1], small_side=self.stride[0])


def growing_none(self: Any, **tensors: Tensor) -> tuple[Tensor, ...]:
    """Before 8.4.0, and for rotated objects before 8.4.8."""
    return _assigned(self, **tensors, min_side=0)


def enlarging_the_smallest(self: Any, gt_bboxes: Tensor, mask_gt: Tensor, **tensors: Tensor) -> tuple[Tensor, ...]:
    """From 8.4.8 to 8.4.38 a rotated object kept its grown sides, in the overlaps and as a target."""
    centres, sides, angles = gt_bboxes.split(2, -1)
    sides = sides.masked_fill((sides < self.stride[0]) & (mask_gt != 0), self.stride_val)
    return growing_none(self, gt_bboxes=torch.cat([centres, sides, angles], -1), mask_gt=mask_gt, **tensors)


def _assigned(self: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    options: dict[str, Any] = {name: getattr(self, name) for name in ("topk", "alpha", "beta", "eps")}
    options["topk2"] = getattr(self, "topk2", None)
    return tuple(task_aligned_assign(*args, **options | kwargs))


def applies(
    numbers: int, self: Any, pd_scores: Tensor, pd_bboxes: Tensor, anc_points: Tensor, gt_labels: Tensor,
    gt_bboxes: Tensor, mask_gt: Tensor, **extra: Any,
) -> bool:  # fmt: skip
    """A subclass's `forward` may read the sizes that the original notes. Without objects that one only fills."""
    tal = ultralytics.utils.tal
    kind = tal.TaskAlignedAssigner if numbers == 4 else tal.RotatedTaskAlignedAssigner
    return (
        is_stock(self, kind, "forward")
        and not extra
        and gt_bboxes.shape[1] > 0
        and gt_bboxes.shape[2] == numbers
        and pd_scores.shape[2] == self.num_classes
        and _is_ordinary(pd_scores, pd_bboxes, gt_labels, gt_bboxes, mask_gt)
    )


def ordinary(labels: Tensor, real: Tensor, classes: int, *finite: Tensor) -> Tensor:
    """Whether all `real` objects have a class and nothing has diverged, as a bool on the device.

    Our operator passes over anything else, where Ultralytics raises, gives NaN or trains a negative label as class 0.
    A sum that overflows only leaves the call to Ultralytics.
    """
    total = torch.stack([tensor.detach().sum(dtype=compute_dtype(*finite)) for tensor in finite]).sum()
    return ((labels < classes) & ((labels >= 0) | ~real)).all() & total.isfinite()


def with_verdict(labels: Tensor, is_ordinary: bool) -> Tensor:
    """A criterion that has read `ordinary` in a sync of its own saves the assigner one."""
    setattr(labels, _VERDICT, is_ordinary)
    return labels


def _is_ordinary(scores: Tensor, boxes: Tensor, labels: Tensor, objects: Tensor, mask: Tensor) -> bool:
    if hasattr(labels, _VERDICT):
        return getattr(labels, _VERDICT)
    return bool(ordinary(labels, mask != 0, scores.shape[2], scores, boxes, objects))
