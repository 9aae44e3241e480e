"""YOLO's final detections."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor, checked_flag, checked_float, checked_host_values, checked_int, detached
from tritonops._core.dtypes import FLOATS, compute_dtype
from tritonops._core.sizes import unusual
from tritonops._core.transforms import refuse_tracing
from tritonops._core.wrapper import operator
from tritonops.ops._unpadded import unpadded
from tritonops.ops.nms import MAX_BOXES, check_candidate_count


def non_max_suppression(
    prediction: Tensor | Sequence[Any],
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Any = None,
    agnostic: bool = False,
    multi_label: bool = False,
    max_det: int | None = 300,
    nc: int | None = 0,
    max_time_img: float | None = None,
    max_nms: int = 30000,
    max_wh: float | None = None,
    rotated: bool = False,
    end2end: bool = False,
    return_idxs: bool = False,
) -> list[Tensor] | tuple[list[Tensor], list[Tensor]]:
    """Turns a YOLO head's output into detections. It makes one host sync for the whole batch.

    Args:
        prediction: `[B, 4 + nc + extra, N]`: `(cx, cy, w, h)`, class scores, then channels to pass on. Of a list or
            tuple, the first item is used. If its last dimension is 6, it is read as with `end2end`.
        conf_thres: in [0, 1]. Only scores above it take part.
        iou_thres: in [0, 1]. A box is suppressed at an IoU above it.
        classes: the class index or indices to keep; all if `None`.
        agnostic: let boxes of different classes suppress each other.
        multi_label: make a candidate of every class that passes, not only of each anchor's best.
        max_det: the most detections for an image.
        nc: the number of classes. With 0, every channel after the box is a class.
        max_time_img: not needed, since no time limit drops images.
        max_nms: how many of an image's best candidates enter NMS.
        max_wh: not needed, since classes are compared and not shifted apart.
        rotated: the last channel is an angle in radians, so `nc` must be given. Boxes are compared by `probiou`, one
            that is suppressed still suppresses others, and rows begin with `(cx, cy, w, h)`.
        end2end: `prediction` is `[B, N, 6 + extra]` from a head that needs no NMS, with rows as they are returned.
            They keep their order, and are only filtered by `conf_thres`, `classes` and `max_det`.
        return_idxs: also return each detection's anchor.

    Returns:
        For each image, `[n, 6 + extra]` as `(x1, y1, x2, y2, score, class, ...)` by falling score, without a gradient.
        With `return_idxs`, a pair of that list and a list of int64 `[n]`.
    """
    checked_flag("return_idxs", return_idxs)
    output: Any = prediction[0] if isinstance(prediction, list | tuple) and prediction else prediction
    check_tensor("prediction", output, "B", "4 + nc + extra", "N", dtypes=FLOATS)
    _, channels, anchors = output.shape
    conf_thres, iou_thres = checked_float("conf_thres", conf_thres, 0, 1), checked_float("iou_thres", iou_thres, 0, 1)
    # Ultralytics' settings may be None, which it takes for off.
    end2end, agnostic, multi_label, rotated = (
        flag is not None and flag for flag in (end2end, agnostic, multi_label, rotated)
    )
    max_det = MAX_BOXES if max_det is None else checked_int("max_det", max_det, 1)
    if checked_flag("end2end", end2end) or unusual(anchors == 6, "a prediction whose last dimension is 6"):
        found = _filtered(output.detach(), conf_thres, classes, max_det)
        return found if return_idxs else found[0]
    if channels < 5:
        raise ValueError(f"prediction must have 4 channels for the box and at least one class, got {channels}")
    nc = checked_int("nc", 0 if nc is None else nc) or channels - 4
    if nc > channels - 4:
        raise ValueError(f"nc must be at most {channels - 4}, the channels of prediction after the box; got {nc}")
    rotated = checked_flag("rotated", rotated)
    if rotated and nc == channels - 4:
        raise ValueError(
            f"nc must be given, and under {nc}, when rotated is true: the last channel of prediction is the angle"
        )
    multi_label = checked_flag("multi_label", multi_label) and nc > 1
    candidates = anchors * nc if multi_label else anchors
    check_candidate_count("prediction", candidates)
    candidates = min(candidates, checked_int("max_nms", max_nms, 1))

    rows, kept_anchors, counts = yolo_detections(
        detached(output),
        None if classes is None else _is_among(torch.arange(nc, device=output.device), classes),
        nc,
        conf_thres,
        iou_thres,
        checked_flag("agnostic", agnostic),
        multi_label,
        candidates,
        min(candidates, max_det),
        rotated,
    )
    sizes = counts.tolist()
    detections = unpadded(rows, sizes)
    return (detections, unpadded(kept_anchors, sizes)) if return_idxs else detections


def _filtered(rows: Tensor, threshold: float, classes: Any, limit: int) -> tuple[list[Tensor], list[Tensor]]:
    """The first `limit` of each image's `rows` that pass, and their indices."""
    refuse_tracing("non_max_suppression")
    if rows.shape[2] < 6:
        raise ValueError(f"prediction must have rows of at least 6 numbers with end2end, got {list(rows.shape)}")
    rows = rows.to(compute_dtype(rows))
    passes = rows[..., 4] > threshold
    if classes is not None:
        passes &= _is_among(rows[..., 5], classes)
    indices = (~passes).argsort(dim=1, stable=True)[:, :limit]
    sizes = passes.sum(1).clamp(max=min(limit, MAX_BOXES)).tolist()
    return unpadded(rows.take_along_dim(indices[..., None], 1), sizes), unpadded(indices, sizes)


def _is_among(labels: Tensor, classes: Any) -> Tensor:
    wanted = checked_host_values("classes", classes, torch.float32, labels.device)
    if wanted.device != labels.device:
        raise ValueError(f"classes must be on the CPU or on {labels.device} like prediction, got {wanted.device}")
    return (labels[..., None] == wanted.flatten()).any(-1)


@operator("nms.yolo", "_ _ _, _")
def yolo_detections(
    prediction: Tensor,
    allowed: Tensor | None,
    classes: int,
    score_threshold: float,
    iou_threshold: float,
    agnostic: bool,
    multi_label: bool,
    max_candidates: int,
    max_output: int,
    rotated: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Padded rows, their anchors, and counts. `allowed` is a mask of classes. Without anchors, `max_output` is 0.

    If `rotated`, the last channel is an angle, and rows keep their (cx, cy, w, h).
    """
    images, channels, _ = prediction.shape
    return (
        prediction.new_empty(images, max_output, 2 + channels - classes, dtype=compute_dtype(prediction)),
        prediction.new_empty(images, max_output, dtype=torch.int64),
        prediction.new_empty(images, dtype=torch.int64),
    )
