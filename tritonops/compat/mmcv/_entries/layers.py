"""Entry points for CARAFE, the oriented layers, the masked convolution and the focal loss."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tritonops._core.checks import check_tensor, checked_float, checked_int
from tritonops._core.dtypes import FLOATS, compute_dtype
from tritonops.compat import mmcv as ours
from tritonops.compat.mmcv import _losses
from tritonops.compat.mmcv._entries.common import add_to, check_upstream, entry, fill
from tritonops.ops import carafe, feature_align, losses, rotated_filter
from tritonops.ops._rois import check_features


@entry
def carafe_naive_forward(
    features: Tensor, masks: Tensor, output: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> None:
    fill("output", output, ours.carafe(features, masks, kernel_size, group_size, scale_factor))


@entry
def carafe_naive_backward(
    top_grad: Tensor, features: Tensor, masks: Tensor, bottom_grad: Tensor, mask_grad: Tensor,
    kernel_size: int, group_size: int, scale_factor: int,
) -> None:  # fmt: skip
    gradients = _carafe_gradients(top_grad, features, masks, kernel_size, group_size, scale_factor)
    add_to("bottom_grad", bottom_grad, gradients[0])
    add_to("mask_grad", mask_grad, gradients[1])


@entry
def carafe_forward(
    features: Tensor, masks: Tensor, rfeatures: Tensor, routput: Tensor, rmasks: Tensor, output: Tensor,
    kernel_size: int, group_size: int, scale_factor: int,
) -> None:  # fmt: skip
    """Backward gets `rfeatures` in place of the features, so they are kept there, with their channels last."""
    carafe_naive_forward(features, masks, output, kernel_size, group_size, scale_factor)
    check_tensor("rfeatures", rfeatures, ..., dtypes=FLOATS)
    fill("rfeatures", rfeatures.view(-1), features.permute(0, 2, 3, 1))


@entry
def carafe_backward(
    top_grad: Tensor, rfeatures: Tensor, masks: Tensor, rtop_grad: Tensor, rbottom_grad_hs: Tensor,
    rbottom_grad: Tensor, rmask_grad: Tensor, bottom_grad: Tensor, mask_grad: Tensor,
    kernel_size: int, group_size: int, scale_factor: int,
) -> None:  # fmt: skip
    check_features("bottom_grad", bottom_grad)
    check_features("rfeatures", rfeatures)
    if rfeatures.numel() != bottom_grad.numel():
        raise ValueError(
            f"rfeatures must have {bottom_grad.numel()} elements like bottom_grad, got {rfeatures.numel()}"
        )
    features = rfeatures.reshape(bottom_grad.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
    gradients = _carafe_gradients(top_grad, features, masks, kernel_size, group_size, scale_factor)
    fill("bottom_grad", bottom_grad, gradients[0])
    fill("mask_grad", mask_grad, gradients[1])


def _carafe_gradients(top_grad: Tensor, features: Tensor, masks: Tensor, *options: int) -> tuple[Tensor, Tensor]:
    arguments = carafe.checked_arguments(features, masks, *options)
    check_upstream("top_grad", top_grad, features, *features.shape[:2], *masks.shape[2:])
    return carafe.carafe_backward(top_grad, *arguments, [True, True])


@entry
def rotated_feature_align_forward(
    features: Tensor, best_bboxes: Tensor, output: Tensor, spatial_scale: float, points: int
) -> None:
    fill("output", output, ours.rotated_feature_align(features, best_bboxes, spatial_scale, points))


@entry
def rotated_feature_align_backward(
    top_grad: Tensor, best_bboxes: Tensor, bottom_grad: Tensor, spatial_scale: float, points: int
) -> None:
    check_features("top_grad", top_grad)
    boxes, scale, points = feature_align.checked_alignment(top_grad, best_bboxes, spatial_scale, points)
    gradient = feature_align.rotated_feature_align_backward(top_grad, boxes, False, scale, points)
    add_to("bottom_grad", bottom_grad, gradient)


@entry
def active_rotated_filter_forward(input: Tensor, indices: Tensor, output: Tensor) -> None:
    fill("output", output, ours.active_rotated_filter(input, indices))


@entry
def active_rotated_filter_backward(grad_out: Tensor, indices: Tensor, grad_in: Tensor) -> None:
    rotated_filter.check_filters("grad_in", grad_in, indices)
    outputs, inputs, orientations, *size = grad_in.shape
    check_upstream("grad_out", grad_out, indices, outputs * indices.shape[3], inputs * orientations, *size)
    fill("grad_in", grad_in, rotated_filter.active_rotated_filter_backward(grad_out, indices))


@entry
def masked_im2col_forward(
    im: Tensor,
    mask_h_idx: Tensor,
    mask_w_idx: Tensor,
    col: Tensor,
    kernel_h: int,
    kernel_w: int,
    pad_h: int,
    pad_w: int,
) -> None:
    """This and the next only copy, before and after the caller's own product. Our `masked_conv2d` needs neither."""
    _check_positions(im, mask_h_idx, mask_w_idx)
    top, left = checked_int("pad_h", pad_h), checked_int("pad_w", pad_w)
    height, width = checked_int("kernel_h", kernel_h, 1), checked_int("kernel_w", kernel_w, 1)
    windows = pad(im[0], (left, width, top, height)).unfold(1, height, 1).unfold(2, width, 1)
    fill("col", col, windows[:, mask_h_idx, mask_w_idx].permute(0, 2, 3, 1).flatten(0, 2))


@entry
def masked_col2im_forward(
    col: Tensor, mask_h_idx: Tensor, mask_w_idx: Tensor, im: Tensor, height: int, width: int, channels: int
) -> None:
    _check_positions(im, mask_h_idx, mask_w_idx)
    check_tensor("col", col, im.shape[1], len(mask_h_idx), dtypes=(im.dtype,))
    im[0][:, mask_h_idx, mask_w_idx] = col


def _check_positions(im: Tensor, rows: Tensor, columns: Tensor) -> None:
    check_tensor("im", im, 1, "C", "H", "W", dtypes=FLOATS)
    check_tensor("mask_h_idx", rows, "M", dtypes=(torch.int64,))
    check_tensor("mask_w_idx", columns, len(rows), dtypes=(torch.int64,))


@entry
def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    fill("output", output, _losses.sigmoid_focal_loss(input, target, gamma, alpha, _unless_empty(weight), "none"))


@entry
def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """The slope of each element's own loss, which the caller multiplies by the upstream gradient."""
    positive, factors = _losses.checked_targets(input, target, _unless_empty(weight))
    upstream = input.new_ones((), dtype=compute_dtype(input)) if factors is None else factors.expand_as(input)
    options = checked_float("alpha", alpha, 0, 1), checked_float("gamma", gamma, 0)
    fill("grad_input", grad_input, losses.focal_loss_backward(upstream, input, positive, *options, False))


def _unless_empty(weight: Tensor) -> Tensor | None:
    check_tensor("weight", weight, ...)
    return weight if weight.numel() else None
