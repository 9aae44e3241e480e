"""MMCV's non-maximum suppression."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from tritonops._core.checks import (
    check_choice,
    check_one_device,
    check_tensor,
    checked_flag,
    checked_float,
    checked_int,
    detached,
    no_boxes_as,
)
from tritonops._core.dtypes import FLOATS, compute_dtype
from tritonops.compat.mmcv._rotated import radian_format
from tritonops.ops import soft_nms as soft
from tritonops.ops.nms import LABEL_TYPES, MAX_BOXES, check_candidate_count, check_candidates, greedy_nms, rotated_nms
from tritonops.ops.nms import nms_quadri as quadrilateral_nms
from tritonops.ops.nms_match import nms_groups

Boxes = TypeVar("Boxes", Tensor, np.ndarray)
Function = TypeVar("Function", bound=Callable[..., Any])


def _also_as_iou_thr(function: Function) -> Function:
    """MMCV still takes `iou_threshold` under its earlier name."""

    @functools.wraps(function)
    def renaming(*args: Any, **kwargs: Any) -> Any:
        renamed = {"iou_threshold": kwargs.pop("iou_thr")} if "iou_thr" in kwargs else {}
        return function(*args, **kwargs, **renamed)

    return cast(Function, renaming)


@_also_as_iou_thr
def nms(
    boxes: Boxes, scores: Boxes, iou_threshold: float, offset: int = 0, score_threshold: float = 0, max_num: int = -1
) -> tuple[Boxes, Boxes]:
    """`mmcv.ops.nms`. It makes one host sync.

    Args:
        boxes: `[N, 4]` as `(x1, y1, x2, y2)`. If it is a NumPy array, so are the results.
        scores: `[N]`.
        iou_threshold: in [0, 1]. A box is suppressed at an IoU above it.
        offset: 0 or 1, added to the length of every side.
        score_threshold: if positive, only scores above it take part.
        max_num: if positive, the most boxes to keep.

    Returns:
        `[M, 5]` boxes with their scores, by falling score, and their int64 indices `[M]`.
    """
    return _detections(_greedy, boxes, scores, None, max_num, iou_threshold, offset, score_threshold)


@_also_as_iou_thr
def soft_nms(
    boxes: Boxes,
    scores: Boxes,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = "linear",
    offset: int = 0,
) -> tuple[Boxes, Boxes]:
    """`mmcv.ops.soft_nms`: each selected box lowers the scores of those it overlaps. It makes one host sync.

    Args:
        boxes: `[N, 4]` as `(x1, y1, x2, y2)`. If it is a NumPy array, so are the results.
        scores: `[N]`.
        iou_threshold: in [0, 1]. `"naive"` and `"linear"` act at an IoU of at least this.
        sigma: the width of `"gaussian"`.
        min_score: after each selection, boxes with a lower score are dropped.
        method: the factor on a positive score: 0 for `"naive"`, `1 - iou` for `"linear"`, and `exp(-iou ** 2 / sigma)`
            for `"gaussian"`.
        offset: 0 or 1, added to the length of every side.

    Returns:
        `[M, 5]` boxes with their decayed scores, in the order of selection, and their int64 indices `[M]`.
    """
    return _detections(_soft, boxes, scores, None, -1, iou_threshold, sigma, min_score, method, offset)


def nms_rotated(
    dets: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None, clockwise: bool = True
) -> tuple[Tensor, Tensor]:
    """`mmcv.ops.nms_rotated`: greedy NMS by `box_iou_rotated`. It makes one host sync.

    Args:
        dets: `[N, 5]` as `(cx, cy, w, h, angle)`, in radians.
        scores: `[N]`.
        iou_threshold: in [0, 1]. A box is suppressed at an IoU above it.
        labels: `[N]` categories. If given, only boxes of the same category suppress each other.
        clockwise: whether a positive angle turns clockwise in the image.

    Returns:
        `[M, 6]` boxes as given with their scores, by falling score, and their int64 indices `[M]`.
    """
    dets = _checked_dets(dets, scores, labels, 5)
    return _detections(_rotated, dets, scores, labels, -1, iou_threshold, clockwise, numbers=5)


def nms_quadri(
    dets: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`mmcv.ops.nms_quadri`: `nms_rotated` of `dets` `[N, 8]`, by `box_iou_quadri`. It gives `[M, 9]` and `[M]`."""
    dets = _checked_dets(dets, scores, labels, 8)
    return _detections(_quadrilaterals, dets, scores, labels, -1, iou_threshold, numbers=8)


def nms_match(dets: Boxes, iou_threshold: float) -> list[Boxes]:
    """`mmcv.ops.nms_match`: each box that NMS keeps, with those that it suppresses. It makes one host sync.

    Args:
        dets: `[N, 5]` as `(x1, y1, x2, y2, score)`. If it is a NumPy array, so are the results.
        iou_threshold: in [0, 1]. As in MMCV, an IoU of at least this is a match.

    Returns:
        The int64 indices of each group by falling score, and the groups by the falling score of their first.
    """
    rows = no_boxes_as(_as_tensor("dets", dets), 5)
    check_tensor("dets", rows, "N", 5, dtypes=FLOATS)
    check_candidate_count("dets", rows.shape[0])
    boxes, scores = detached(rows)[:, :4], detached(rows)[:, 4]
    groups, members = nms_groups(boxes, scores, checked_float("iou_threshold", iou_threshold, 0, 1))
    sizes = [size for _, size in sorted(Counter(groups.tolist()).items())]
    parts = [part.clone() for part in members.split(sizes)]  # or each would hold, and pickle, all members
    return [part.numpy() for part in parts] if isinstance(dets, np.ndarray) else parts


def _checked_dets(dets: Tensor, scores: Tensor, labels: Tensor | None, numbers: int) -> Tensor:
    dets = no_boxes_as(dets, numbers)
    check_candidates(dets, scores, name="dets", numbers=numbers)
    if labels is not None:
        check_tensor("labels", labels, *scores.shape, dtypes=LABEL_TYPES)
    check_one_device(("dets", "scores", "labels"), (dets, scores, labels))
    return dets


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, nms_cfg: Mapping[str, Any] | None, class_agnostic: bool = False
) -> tuple[Tensor, Tensor]:
    """`mmcv.ops.batched_nms`: one of the other kinds of NMS, in which only boxes of one category act on each other.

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
        return _detections(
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
    return _detections(select, boxes, scores, None if agnostic else idxs, max_num, numbers=numbers, **options)


def _detections(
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
    boxes, scores = _as_tensor("boxes", boxes), _as_tensor("scores", scores)
    check_candidates(boxes, scores, numbers=numbers, score_types=FLOATS)
    max_num = checked_int("max_num", max_num, None)
    indices, selected = select(boxes, scores, idxs, min(max_num, MAX_BOXES) if max_num > 0 else None, *args, **options)
    dtype = compute_dtype(boxes, scores)
    dets = torch.cat([boxes[indices].to(dtype), selected[:, None].to(dtype)], 1)
    return (dets.numpy(force=True), indices.numpy()) if wants_arrays else (dets, indices)


def _as_tensor(name: str, value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind not in "fiu":
        raise TypeError(f"{name} must hold real numbers, got an array of {value.dtype}")
    return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))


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
    indices = greedy_nms(
        boxes,
        scores,
        iou_threshold,
        max_output=limit,
        idxs=idxs,
        score_threshold=floor if floor > 0 else None,
        inclusive=_is_inclusive(offset),
    )
    return indices, scores[indices]


def _rotated(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, limit: int | None, iou_threshold: float, clockwise: bool = True
) -> tuple[Tensor, Tensor]:
    indices = rotated_nms(boxes, scores, iou_threshold, limit, idxs, radian_format(clockwise))
    return indices, scores[indices]


def _quadrilaterals(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, limit: int | None, iou_threshold: float
) -> tuple[Tensor, Tensor]:
    indices = quadrilateral_nms(boxes, scores, checked_float("iou_threshold", iou_threshold, 0, 1), limit, idxs)
    return indices, scores[indices]


def _soft(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    limit: int | None,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = "linear",
    offset: int = 0,
) -> tuple[Tensor, Tensor]:
    check_choice("method", method, ("naive", "linear", "gaussian"))
    iou_threshold, sigma = checked_float("iou_threshold", iou_threshold, 0, 1), checked_float("sigma", sigma, 0)
    if method == "gaussian" and sigma == 0:
        raise ValueError("sigma must be positive with method 'gaussian', got 0")
    floor, inclusive = checked_float("min_score", min_score), _is_inclusive(offset)
    decay = method, iou_threshold, sigma
    return soft.decayed_nms(detached(boxes), detached(scores), idxs, limit, decay, floor, inclusive=inclusive)


def _sorted(_boxes: Tensor, scores: Tensor, _idxs: None, _limit: None) -> tuple[Tensor, Tensor]:
    # Some devices sort by the sign bit, which NaN and zero may have.
    indices = torch.where(scores.isnan(), torch.nan, scores + 0).argsort(descending=True, stable=True)
    return indices, scores[indices]


def _is_inclusive(offset: Any) -> bool:
    if checked_int("offset", offset) > 1:
        raise ValueError(f"offset must be 0 or 1, got {offset}")
    return bool(offset == 1)


_TYPES: dict[str, tuple[Callable[..., tuple[Tensor, Tensor]], int, tuple[str, ...]]] = {
    "nms": (_greedy, 4, ("iou_threshold", "offset", "score_threshold")),
    "soft_nms": (_soft, 4, ("iou_threshold", "sigma", "min_score", "method", "offset")),
    "nms_rotated": (_rotated, 5, ("iou_threshold", "clockwise")),
    "nms_quadri": (_quadrilaterals, 8, ("iou_threshold",)),
}
