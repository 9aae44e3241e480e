"""MMCV's non-maximum suppression."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import (
    check_choice,
    check_one_device,
    check_tensor,
    checked_flag,
    checked_float,
)
from tritonops.ops._detections import Boxes, also_as_iou_thr, detections, is_inclusive, threshold_and_limit
from tritonops.ops.nms import LABEL_TYPES, greedy_nms
from tritonops.ops.quadrilaterals import nms_quadri, select_quadrilaterals
from tritonops.ops.rotated import nms_rotated, select_rotated
from tritonops.ops.soft_nms import select_softly, soft_nms


@also_as_iou_thr
def nms(
    boxes: Boxes, scores: Boxes, iou_threshold: float, offset: int = 0, score_threshold: float = 0, max_num: int = -1
) -> tuple[Boxes, Boxes]:
    """`mmcv.ops.nms`: greedy NMS that also returns the kept boxes. It makes one host sync.

    Args:
        boxes: `[N, 4]` as `(x1, y1, x2, y2)`. If it is a NumPy array, so are the results.
        scores: `[N]`.
        iou_threshold: a box is suppressed at an IoU above it, so from 1 on none is.
        offset: 0 or 1, added to the length of every side.
        score_threshold: if positive, only scores above it take part.
        max_num: if positive, the most boxes to keep.

    Returns:
        `[M, 5]` boxes with their scores, by falling score, and their int64 indices `[M]`.
    """
    return detections(_greedy, boxes, scores, None, max_num, iou_threshold, offset, score_threshold)


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, nms_cfg: Mapping[str, Any] | None, class_agnostic: bool = False
) -> tuple[Tensor, Tensor]:
    """`mmcv.ops.batched_nms`: one of MMCV's kinds of NMS, within each category.

    Args:
        boxes: `[N, 4]` as `(x1, y1, x2, y2)`, or as `nms_rotated` or `nms_quadri` takes them.
        scores: `[N]`.
        idxs: `[N]` categories. It may be `None` where they play no part.
        nms_cfg: `type` (`"nms"`, the default, `"soft_nms"`, `"nms_rotated"` or `"nms_quadri"`), that function's
            arguments, and optionally `max_num`, `class_agnostic` and `split_thr`. The last is not needed, since memory
            is bounded without it. `None` only sorts the boxes, of any kind.
        class_agnostic: let all boxes act on each other, unless `nms_cfg` says otherwise.

    Returns:
        The kept boxes with their scores as a last column, by falling score, and their int64 indices `[M]`.
    """
    check_tensor("boxes", boxes, "N", "K")
    check_tensor("scores", scores, boxes.shape[0])
    if idxs is not None:
        check_tensor("idxs", idxs, *scores.shape, dtypes=LABEL_TYPES)
    check_one_device(("boxes", "scores", "idxs"), (boxes, scores, idxs))
    if nms_cfg is None:
        return detections(
            _sorted, boxes, scores, None, -1, numbers=5 if boxes.shape[1] == 5 else 8 if boxes.shape[1] == 8 else 4
        )
    if not isinstance(nms_cfg, Mapping):
        raise TypeError(f"nms_cfg must be a dict or None, got {type(nms_cfg).__name__}")
    options = {"iou_threshold" if key == "iou_thr" else key: value for key, value in nms_cfg.items()}
    kind, max_num = options.pop("type", "nms"), options.pop("max_num", -1)
    agnostic = checked_flag("class_agnostic", options.pop("class_agnostic", class_agnostic))
    if idxs is None and not agnostic:
        raise TypeError("idxs must be a torch.Tensor unless class_agnostic is set, got None")
    options.pop("split_thr", None)
    kind = kind.__name__ if kind in (nms, soft_nms, nms_rotated, nms_quadri) else kind
    if callable(kind) or kind == "nms_match":
        raise NotImplementedError(f"nms_cfg['type'] {kind!r} is not implemented; only {', '.join(_TYPES)} are")
    check_choice("nms_cfg['type']", kind, tuple(_TYPES))
    select, numbers, names = _TYPES[kind]
    for key in options:
        check_choice(f"a key of nms_cfg with type {kind!r}", key, names)
    if kind != "soft_nms" and "iou_threshold" not in options:
        raise ValueError("nms_cfg must have the key 'iou_threshold'")
    return detections(select, boxes, scores, None if agnostic else idxs, max_num, numbers=numbers, **options)


def _greedy(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    limit: int | None,
    iou_threshold: float,
    offset: int = 0,
    score_threshold: float = 0,
) -> tuple[Tensor, Tensor]:
    floor = checked_float("score_threshold", score_threshold)
    iou_threshold, limit = threshold_and_limit(iou_threshold, limit)
    indices = greedy_nms(
        boxes,
        scores,
        iou_threshold,
        max_output=limit,
        idxs=idxs,
        score_threshold=floor if floor > 0 else None,
        inclusive=is_inclusive(offset),
    )
    return indices, scores[indices]


def _sorted(_boxes: Tensor, scores: Tensor, _idxs: None, _limit: None) -> tuple[Tensor, Tensor]:
    # Some devices sort by the sign bit, which NaN and zero may have.
    keys = torch.where(scores.isnan(), torch.nan, scores + 0) if scores.is_floating_point() else scores
    indices = keys.argsort(descending=True, stable=True)
    return indices, scores[indices]


_TYPES: dict[str, tuple[Callable[..., tuple[Tensor, Tensor]], int, tuple[str, ...]]] = {
    "nms": (_greedy, 4, ("iou_threshold", "offset", "score_threshold")),
    "soft_nms": (select_softly, 4, ("iou_threshold", "sigma", "min_score", "method", "offset")),
    "nms_rotated": (select_rotated, 5, ("iou_threshold", "clockwise")),
    "nms_quadri": (select_quadrilaterals, 8, ("iou_threshold",)),
}
