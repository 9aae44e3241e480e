"""How MMCV's kinds of NMS take boxes and return detections."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from tritonops._core.checks import (
    check_one_device,
    check_tensor,
    checked_float,
    checked_int,
    no_boxes_as,
)
from tritonops._core.dtypes import compute_dtype
from tritonops.ops.nms import (
    LABEL_TYPES,
    MAX_BOXES,
    check_candidates,
)

Boxes = TypeVar("Boxes", Tensor, np.ndarray)


Function = TypeVar("Function", bound=Callable[..., Any])


def also_as_iou_thr(function: Function) -> Function:
    """MMCV still takes `iou_threshold` under its earlier name."""

    @functools.wraps(function)
    def renaming(*args: Any, **kwargs: Any) -> Any:
        renamed = {"iou_threshold": kwargs.pop("iou_thr")} if "iou_thr" in kwargs else {}
        return function(*args, **kwargs, **renamed)

    return cast(Function, renaming)


def checked_dets(dets: Tensor, scores: Tensor, labels: Tensor | None, numbers: int) -> Tensor:
    dets = no_boxes_as(dets, numbers)
    check_candidates(dets, scores, name="dets", numbers=numbers)
    if labels is not None:
        check_tensor("labels", labels, *scores.shape, dtypes=LABEL_TYPES)
    check_one_device(("dets", "scores", "labels"), (dets, scores, labels))
    return dets


def detections(
    select: Callable[..., tuple[Tensor, Tensor]],
    boxes: Any,
    scores: Any,
    idxs: Tensor | None,
    max_num: int,
    *args: Any,
    numbers: int = 4,
    **options: Any,
) -> tuple[Any, Any]:
    """Runs `select`, which gives indices and scores, and returns them as MMCV does. A box has that many `numbers`."""
    wants_arrays = isinstance(boxes, np.ndarray)
    boxes, scores = as_tensor("boxes", boxes), as_tensor("scores", scores)
    check_candidates(boxes, scores, numbers=numbers)
    max_num = checked_int("max_num", max_num, None)
    indices, selected = select(boxes, scores, idxs, min(max_num, MAX_BOXES) if max_num > 0 else None, *args, **options)
    dtype = compute_dtype(boxes, scores)
    dets = torch.cat([boxes[indices].to(dtype), selected[:, None].to(dtype)], 1)
    return (dets.numpy(force=True), indices.numpy()) if wants_arrays else (dets, indices)


def threshold_and_limit(iou_threshold: Any, limit: int | None = None) -> tuple[float, int | None]:
    """MMCV's greedy NMS takes any threshold. No IoU is above 1, and below 0 the best box suppresses all others."""
    threshold = checked_float("iou_threshold", iou_threshold)
    if threshold < 0:
        return 0.0, 1
    return 1.0 if threshold > 1 else threshold, limit


def reached_threshold(iou_threshold: Any) -> float:
    """Likewise where an IoU that equals the threshold counts. Every IoU reaches 0, and none reaches 2."""
    threshold = checked_float("iou_threshold", iou_threshold)
    return 0.0 if threshold < 0 else 2.0 if threshold > 1 else threshold


def as_tensor(name: str, value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind not in "fiu":
        raise TypeError(f"{name} must hold real numbers, got an array of {value.dtype}")
    return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))


def is_inclusive(offset: Any) -> bool:
    if checked_int("offset", offset) > 1:
        raise ValueError(f"offset must be 0 or 1, got {offset}")
    return bool(offset == 1)
