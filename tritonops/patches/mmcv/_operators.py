"""Where MMCV's callers expect something other than `tritonops.compat.mmcv` gives."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import detached
from tritonops.compat import mmcv as ours
from tritonops.compat.mmcv._entries.common import chosen
from tritonops.ops import roiaware_pool
from tritonops.ops._rois import check_features
from tritonops.ops.attention import ms_deform_attn
from tritonops.ops.deform_conv import Pair, checked_pair, output_side
from tritonops.patches._engine.parts import Function
from tritonops.patches.mmcv._habits import caller, maps_as_read
from tritonops.patches.mmcv._inverted import check_sides


def as_measurement(overlap: Function) -> Function:
    """MMCV's IoU matrices have the boxes' type and no gradient, so losses use them as targets without detaching."""

    @functools.wraps(overlap)
    def measure(*args: Any, **kwargs: Any) -> Tensor:
        result = detached(overlap(*args, **kwargs))
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        return result.to(first.dtype) if first.is_floating_point() else result

    return measure


def needs_no_gradient(boxes_a: Tensor, boxes_b: Tensor) -> bool:
    """MMCV's `boxes_iou3d` has one, through the heights and volumes."""
    return not (torch.is_grad_enabled() and any(getattr(boxes, "requires_grad", False) for boxes in (boxes_a, boxes_b)))


def ignoring_scores(overlap: Function, numbers: int) -> Function:
    """MMRotate's evaluation leaves a score after each detection's `numbers`, which MMCV's CPU code steps over."""

    @functools.wraps(overlap)
    def measure(bboxes1: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        scored = isinstance(bboxes1, Tensor) and bboxes1.shape[1:] == (numbers + 1,)
        return overlap(bboxes1[:, :numbers] if scored else bboxes1, *args, **kwargs)

    return measure


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, nms_cfg: Mapping[str, Any] | None, class_agnostic: bool = False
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
    may_be_a_copy = not caller.is_known and _is_of_a_finer_level(offset, input, stride)
    if caller.is_known or may_be_a_copy:
        for name, tensor in ("input", input), ("offset", offset), ("mask", mask), ("weight", weight):
            check_features(name, tensor)
        steps = map(checked_pair, ("stride", "padding", "dilation"), (stride, padding, dilation), (1, 0, 1))
        rows, columns = map(output_side, input.shape[2:], weight.shape[2:], *steps)
        if may_be_a_copy and offset.shape[2:] != (rows, columns) and not torch.compiler.is_compiling():
            warnings.warn(_MISREAD, stacklevel=1)
        offset, mask = maps_as_read(offset, rows, columns), maps_as_read(mask, rows, columns)
    options = stride, padding, dilation, groups, deform_groups
    return ours.modulated_deform_conv2d(input, offset, mask, weight, bias, *options)


_MISREAD = (
    "modulated_deform_conv2d got the offset of a finer level, as from a copy of DyHead. As in MMCV, each image's first "
    "numbers are read as if offset and mask had the result's size, which misplaces them. Unless your weights were "
    "trained that way, resize both."
)


def _is_of_a_finer_level(offset: Tensor, input: Tensor, stride: Pair) -> bool:
    """Many projects hold a copy of DyHead. A forgotten stride or padding gives other shapes, and stays an error."""
    if not (isinstance(offset, Tensor) and isinstance(input, Tensor)):
        return False
    finer, coarser = offset.shape[2:], input.shape[2:]
    if finer == coarser or not len(finer) == len(coarser) == 2:
        return False
    halved = all(abs(fine - 2 * coarse) <= 1 for fine, coarse in zip(finer, coarser, strict=True))
    return halved and checked_pair("stride", stride, 1) == (1, 1)


def roi_align(
    input: Tensor, rois: Tensor, output_size: Pair,
    spatial_scale: float = 1.0, sampling_ratio: int = 0, pool_mode: str = "avg", aligned: bool = True,
) -> Tensor:  # fmt: skip
    pooled = ours.roi_align(input, rois, output_size, spatial_scale, sampling_ratio, pool_mode, aligned)
    check_sides(rois, aligned)
    return pooled


def roi_align_rotated(
    input: Tensor, rois: Tensor, output_size: Pair,
    spatial_scale: float, sampling_ratio: int = 0, aligned: bool = True, clockwise: bool = False,
) -> Tensor:  # fmt: skip
    pooled = ours.roi_align_rotated(input, rois, output_size, spatial_scale, sampling_ratio, aligned, clockwise)
    check_sides(rois, aligned)
    return pooled


def roiaware_pool3d(
    rois: Tensor, pts: Tensor, pts_feature: Tensor, out_size: int | Sequence[int], max_pts_per_voxel: int, mode: int
) -> Tensor:
    """MMCV's module passes its mode as a number."""
    method = chosen("mode", mode, *roiaware_pool.MODES)
    return roiaware_pool.roiaware_pool3d(rois, pts, pts_feature, out_size, max_pts_per_voxel, method)


def has_no_masks(self: Any, mask: Tensor) -> bool:
    """MMCV's own `CARAFEPack` can't reshape an empty batch."""
    return mask.shape[0] == 0


def pool_nothing(self: Any, input: Tensor, rois: Tensor) -> Tensor:
    """Nor can its deformable poolers. Their parameters still get a gradient, which distributed training waits for."""
    pooled = ours.roi_align(input, rois, self.output_size)
    return pooled + sum(parameter.sum() for parameter in self.parameters())


def has_no_rois(self: Any, input: Tensor, rois: Tensor) -> bool:
    return rois.shape[0] == 0


def attention(
    value: Tensor, value_spatial_shapes: Tensor, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    return ms_deform_attn(value, value_spatial_shapes, None, sampling_locations, attention_weights)
