"""Convolution at chosen positions only."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor, detached
from tritonops._core.dtypes import FLOATS, INTEGERS
from tritonops._core.sizes import unusual
from tritonops._core.wrapper import operator
from tritonops.ops._rois import check_features
from tritonops.ops.deform_conv import Pair, checked_pair


def masked_conv2d(
    features: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, padding: Pair = 0, stride: Pair = 1
) -> Tensor:
    """`mmcv.ops.masked_conv2d`: `conv2d` where `mask` is positive, and 0 elsewhere. It makes no host sync.

    It is for inference. As in MMCV it has no gradient, but here asking for one raises.

    Products are in float32 or float64, never TF32.

    Args:
        features: `[N, C, H, W]`, of any floating-point type and layout.
        mask: `[N, height, width]`, the size of the result, of any real type or bool.
        weight: `[O, C, kh, kw]`.
        bias: `[O]`, or None.
        padding: zeros around the map, as `(rows, columns)` or one number for both.
        stride: must be 1, as in MMCV.

    Returns:
        `[N, O, height, width]` with the type of `features`.
    """
    check_features("features", features)
    images, channels, height, width = features.shape
    check_tensor("weight", weight, "O", channels, "kh", "kw", dtypes=FLOATS)
    if bias is not None:
        check_tensor("bias", bias, weight.shape[0], dtypes=FLOATS)
    if tuple(checked_pair("stride", stride, 1)) != (1, 1):
        raise ValueError(f"stride must be 1, as in MMCV, got {stride}")
    top, left = checked_pair("padding", padding, 0)
    size = height + 2 * top - weight.shape[2] + 1, width + 2 * left - weight.shape[3] + 1
    if unusual((size[0] < 0) | (size[1] < 0), "filters larger than the padded map"):
        padded = f"{height + 2 * top} x {width + 2 * left}"
        raise ValueError(f"weight must fit in the padded map of {padded} cells, got shape {list(weight.shape)}")
    check_tensor("mask", mask, images, *size, dtypes=(*FLOATS, *INTEGERS, torch.bool))
    if unusual(mask.numel() > 2**30, "a mask of over 2**30 positions"):
        raise ValueError(f"mask must have at most 2**30 positions, got shape {list(mask.shape)}")
    return _masked_conv2d(features, detached(mask), weight, bias, [top, left])


@operator("deformable.masked_conv", "B C _ _, B _ _, O C _ _, O")
def _masked_conv2d(
    features: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]
) -> Tensor:
    return features.new_empty(mask.shape[0], weight.shape[0], *mask.shape[1:])
