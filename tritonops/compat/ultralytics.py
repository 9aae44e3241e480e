"""The post-processing of Ultralytics' YOLO models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._checks import check_tensor, checked_flag, checked_float, checked_host_values, checked_int
from tritonops._dtypes import FLOATS
from tritonops.ops.nms import check_candidate_count
from tritonops.ops.yolo import yolo_detections

__all__ = ["non_max_suppression"]


def non_max_suppression(
    prediction: Tensor | Sequence[Any],
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Any = None,
    agnostic: bool = False,
    multi_label: bool = False,
    max_det: int = 300,
    nc: int = 0,
    *,
    max_nms: int = 30000,
    return_idxs: bool = False,
    max_time_img: float | None = None,
    max_wh: float | None = None,
    rotated: bool = False,
    end2end: bool = False,
) -> list[Tensor] | tuple[list[Tensor], list[Tensor]]:
    """Turns a YOLO head's output into detections, with one host sync for the whole batch.

    Args:
        prediction: `[B, 4 + nc + extra, N]`: `(cx, cy, w, h)`, class scores, then channels to pass on. Of a list or
            tuple, the first item is used.
        conf_thres: in [0, 1]. Only scores above it take part.
        iou_thres: in [0, 1]. A box is suppressed at an IoU above it.
        classes: the class index or indices to keep; all if `None`.
        agnostic: let boxes of different classes suppress each other.
        multi_label: make a candidate of every class that passes, not only of each anchor's best.
        max_det: the most detections for an image.
        nc: the number of classes. With 0, every channel after the box is a class.
        max_nms: how many of an image's best candidates enter NMS.
        return_idxs: also return each detection's anchor.
        max_time_img: not needed, since no time limit drops images.
        max_wh: not needed, since classes are compared and not shifted apart.
        rotated: must be false.
        end2end: must be false.

    Returns:
        For each image, `[n, 6 + extra]` as `(x1, y1, x2, y2, score, class, ...)` by falling score, without a gradient.
        With `return_idxs`, a pair of that list and a list of int64 `[n]`.
    """
    for name, value in (("rotated", rotated), ("end2end", end2end)):
        if value:
            raise NotImplementedError(f"{name} must be false: this handles upright boxes from a head that needs NMS")
    checked_flag("return_idxs", return_idxs)
    output: Any = prediction[0] if isinstance(prediction, list | tuple) and prediction else prediction
    check_tensor("prediction", output, "B", "4 + nc + extra", "N", dtypes=FLOATS)
    _, channels, anchors = output.shape
    if channels < 5:
        raise ValueError(f"prediction must have 4 channels for the box and at least one class, got {channels}")
    nc = checked_int("nc", nc) or channels - 4
    if nc > channels - 4:
        raise ValueError(f"nc must be at most {channels - 4}, the channels of prediction after the box; got {nc}")
    multi_label = checked_flag("multi_label", multi_label) and nc > 1
    candidates = anchors * nc if multi_label else anchors
    check_candidate_count("prediction", candidates)
    candidates = min(candidates, checked_int("max_nms", max_nms, 1))

    rows, kept_anchors, counts = yolo_detections(
        output.detach(),
        None if classes is None else _class_mask(classes, nc, output.device),
        nc,
        checked_float("conf_thres", conf_thres, 0, 1),
        checked_float("iou_thres", iou_thres, 0, 1),
        checked_flag("agnostic", agnostic),
        multi_label,
        candidates,
        min(candidates, checked_int("max_det", max_det, 1)),
    )
    sizes = counts.tolist()
    detections = _unpadded(rows, sizes)
    return (detections, _unpadded(kept_anchors, sizes)) if return_idxs else detections


def _unpadded(padded: Tensor, sizes: list[int]) -> list[Tensor]:
    """`padded[image, :size]` for each image, by one slice each."""
    rows, width = padded.flatten(0, 1), padded.shape[1]
    return [rows[image * width : image * width + size] for image, size in enumerate(sizes)]


def _class_mask(classes: Any, count: int, device: torch.device) -> Tensor:
    wanted = checked_host_values("classes", classes, torch.float32, device)
    if wanted.device != device:
        raise ValueError(f"classes must be on the CPU or on {device} like prediction, got {wanted.device}")
    return (torch.arange(count, device=device)[:, None] == wanted.flatten()).any(1)
