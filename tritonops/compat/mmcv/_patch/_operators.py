"""Where MMCV's callers expect something other than `tritonops.compat.mmcv` gives."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tritonops._core.checks import detached
from tritonops.compat import mmcv as ours
from tritonops.compat._engine.parts import Function
from tritonops.ops._rois import check_features
from tritonops.ops.attention import ms_deform_attn
from tritonops.ops.deform_conv import Pair, checked_pair, output_side


def as_measurement(overlap: Function) -> Function:
    """MMCV's IoU matrices have the boxes' type and no gradient, so losses use them as targets without detaching."""

    @functools.wraps(overlap)
    def measure(*args: Any, **kwargs: Any) -> Tensor:
        result = detached(overlap(*args, **kwargs))
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        return result.to(first.dtype) if first.is_floating_point() else result

    return measure


def ignoring_scores(overlap: Function, numbers: int) -> Function:
    """MMRotate's evaluation leaves a score after each detection's `numbers`, which MMCV's CPU code steps over."""

    @functools.wraps(overlap)
    def measure(bboxes1: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        scored = isinstance(bboxes1, Tensor) and bboxes1.shape[1:] == (numbers + 1,)
        return overlap(bboxes1[:, :numbers] if scored else bboxes1, *args, **kwargs)

    return measure


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor, nms_cfg: Mapping[str, Any] | None, class_agnostic: bool = False
) -> tuple[Tensor, Tensor]:
    nms_cfg = None if nms_cfg is None else {**nms_cfg, "type": _nms_type(nms_cfg)}
    if isinstance(idxs, Tensor) and isinstance(boxes, Tensor):
        idxs = idxs.to(boxes.device)  # DDQ makes them on the CPU
    return ours.batched_nms(boxes, scores, idxs, nms_cfg, class_agnostic)


def is_known_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, nms_cfg: Any, class_agnostic: bool = False) -> bool:
    return nms_cfg is None or _nms_type(nms_cfg) in ("nms", "soft_nms", "nms_rotated", "nms_quadri")


def _nms_type(nms_cfg: Mapping[str, Any]) -> Any:
    """Configs written in Python give MMCV's function in place of its name."""
    kind = nms_cfg.get("type", "nms")
    return kind.__name__ if getattr(kind, "__module__", None) == "mmcv.ops.nms" else kind


def modulated_deform_conv2d(
    input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1, groups: int = 1, deform_groups: int = 1,
) -> Tensor:  # fmt: skip
    """DyHead and GLIP pass a finer level's offsets and masks, and their checkpoints have learned MMCV's reading."""
    for name, tensor in ("input", input), ("offset", offset), ("mask", mask), ("weight", weight):
        check_features(name, tensor)
    steps = (
        checked_pair("stride", stride, 1),
        checked_pair("padding", padding, 0),
        checked_pair("dilation", dilation, 1),
    )
    rows, columns = map(output_side, input.shape[2:], weight.shape[2:], *steps)
    offset, mask = _as_mmcv_reads(offset, rows, columns), _as_mmcv_reads(mask, rows, columns)
    return ours.modulated_deform_conv2d(input, offset, mask, weight, bias, *steps, groups, deform_groups)


def _as_mmcv_reads(maps: Tensor, rows: int, columns: int) -> Tensor:
    """It never looks at their size, and takes as many of an image's first numbers as it needs."""
    _, channels, height, width = maps.shape
    if height * width <= rows * columns:
        return maps
    return maps.flatten(1)[:, : channels * rows * columns].unflatten(1, (channels, rows, columns))


def attention(
    value: Tensor, value_spatial_shapes: Tensor, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    return ms_deform_attn(value, value_spatial_shapes, None, sampling_locations, attention_weights)
