"""RoI pooling, around ONNX's `RoiAlign` and `MaxRoiPool`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tritonops._core.dtypes import compute_dtype


def roi_align(
    input: Tensor, rois: Tensor, bins_y: int, bins_x: int, scale: float, sampling_ratio: int, aligned: bool
) -> Tensor:
    dtype = compute_dtype(input, rois)
    sound, valid, fill = _screened(rois.to(dtype), input.shape[0], scale)
    attributes: dict[str, int | float | str] = {
        "output_height": bins_y,
        "output_width": bins_x,
        "sampling_ratio": sampling_ratio,
        "coordinate_transformation_mode": "half_pixel" if aligned else "output_half_pixel",
    }
    pooled = torch.onnx.ops.symbolic(
        "RoiAlign",
        (input.to(dtype), sound[:, 1:], sound[:, 0].long()),
        dict(attributes),
        dtype=dtype,
        shape=(rois.shape[0], input.shape[1], bins_y, bins_x),
    )
    return pooled.where(valid, fill).to(input.dtype)


def pyramid_roi_align(
    features: Sequence[Tensor], rois: Tensor, bins_y: int, bins_x: int,
    scales: Sequence[float], split_area: float, sampling_ratio: int, aligned: bool,
) -> Tensor:  # fmt: skip
    rois = rois.to(compute_dtype(rois, *features))
    area = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
    levels = torch.zeros_like(area, dtype=torch.int64)
    for step in range(len(scales) - 1):
        levels = levels + (area >= split_area * 4**step).long()
    pooled = features[0].new_zeros(rois.shape[0], features[0].shape[1], bins_y, bins_x)
    for level, (maps, scale) in enumerate(zip(features, scales, strict=False)):
        own = (levels == level).nonzero()[:, 0]
        part = roi_align(maps, rois[own], bins_y, bins_x, scale, sampling_ratio, aligned)
        pooled = pooled.index_put((own,), part.to(pooled.dtype))
    return pooled


def roi_pool(input: Tensor, boxes: Tensor, bins_y: int, bins_x: int, scale: float) -> tuple[Tensor, None]:
    """Only a backward pass needs the cells of the maxima."""
    dtype = compute_dtype(input, boxes)
    sound, valid, fill = _screened(boxes.to(dtype), input.shape[0], scale)
    pooled = torch.onnx.ops.symbolic(
        "MaxRoiPool",
        (input.to(dtype), sound),
        {"pooled_shape": [bins_y, bins_x]},
        dtype=dtype,
        shape=(boxes.shape[0], input.shape[1], bins_y, bins_x),
    )
    return pooled.where(valid, fill).to(input.dtype), None


def _screened(rois: Tensor, images: int, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Scaled RoIs that a runtime can follow, which of them are real, and the result of the others: 0 or NaN."""
    image, corners = rois[:, :1], rois[:, 1:] * scale
    finite = (corners[:, 2:] - corners[:, :2]).abs() < math.inf
    valid = (image >= 0) & (image < images) & finite[:, :1] & finite[:, 1:]
    fill = torch.full_like(image, math.nan).masked_fill(image < 0, 0)
    return torch.cat([image, corners], 1).where(valid, 0), valid[..., None, None], fill[..., None, None]
