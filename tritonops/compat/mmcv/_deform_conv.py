"""MMCV's deformable convolutions."""

from torch import Tensor

from tritonops._core.checks import check_tensor, checked_flag, checked_int
from tritonops._core.dtypes import FLOATS
from tritonops.ops._rois import check_features
from tritonops.ops.deform_conv import Convolution, Pair, checked_convolution, strict_deform_conv2d


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """`mmcv.ops.deform_conv2d`: `tritonops.deform_conv2d` without a mask, in the type of `offset`.

    As in MMCV, a sample that isn't finite, or lies at exactly -1, reads 0 and gives its offset no gradient.
    `groups` and `deform_groups` must fit the shapes of `weight` and `offset`. As in MMCV, `bias` must be false.
    `im2col_step` only sizes MMCV's scratch memory, so it has no effect.
    """
    if bias is not None and checked_flag("bias", bias):
        raise NotImplementedError("bias must be False, as in MMCV; modulated_deform_conv2d takes a bias")
    checked_int("im2col_step", im2col_step, 1)
    steps = stride, padding, dilation
    return strict_deform_conv2d(*checked_arguments(input, offset, weight, None, None, steps, groups, deform_groups))


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """`mmcv.ops.modulated_deform_conv2d`: MMCV's `deform_conv2d` with a mask and a bias."""
    check_tensor("mask", mask, ..., dtypes=FLOATS)
    steps = stride, padding, dilation
    return strict_deform_conv2d(*checked_arguments(input, offset, weight, bias, mask, steps, groups, deform_groups))


def checked_arguments(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
    steps: tuple[Pair, Pair, Pair], groups: int, deform_groups: int,
) -> Convolution:  # fmt: skip
    """`steps` are the stride, the padding and the dilation."""
    for name, tensor in ("input", input), ("offset", offset), ("weight", weight):
        check_features(name, tensor)
    if checked_int("groups", groups, 1) * weight.shape[1] != input.shape[1]:
        sizes = f"{groups} * {weight.shape[1]} and {input.shape[1]}"
        raise ValueError(f"groups * weight.shape[1] must equal the channels of input, got {sizes}")
    wanted = checked_int("deform_groups", deform_groups, 1) * 2 * weight.shape[2] * weight.shape[3]
    if offset.shape[1] != wanted:
        raise ValueError(f"offset must have deform_groups * 2 * kh * kw = {wanted} channels, got {offset.shape[1]}")
    return checked_convolution(input.to(offset.dtype), offset, weight, bias, mask, *steps)
