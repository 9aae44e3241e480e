"""R3Det's feature refinement."""

from typing import Any

from torch import Tensor

from tritonops._core.checks import check_one_device, check_tensor, checked_int, detached
from tritonops._core.outputs import empty_features, is_channels_last
from tritonops._core.sizes import unusual
from tritonops._core.wrapper import operator
from tritonops.ops._rois import check_features, checked_scale


def rotated_feature_align(
    features: Tensor, best_rbboxes: Tensor, spatial_scale: float = 1 / 8, points: int = 1
) -> Tensor:
    """`mmcv.ops.rotated_feature_align`: adds to each cell the features sampled at its box. The samples are bilinear.

    A point more than a cell off the map adds nothing. One that isn't finite makes its cell NaN and passes no gradient.

    Args:
        features: `[N, C, H, W]`, of any floating-point type and layout.
        best_rbboxes: `[N, H, W, 5]`, or those boxes in any shape `[..., 5]`. As in MMCV they are read as
            `(row, column, w, h, angle)`, in radians: the first number is y.
        spatial_scale: the factor from the boxes' coordinates to those of `features`.
        points: 1 for the centre, or 5 for the corners too.

    Returns:
        `[N, C, H, W]` with the type of `features`. Differentiable in `features`.
    """
    check_features("features", features)
    options = checked_alignment(features, best_rbboxes, spatial_scale, points)
    return _rotated_feature_align(features, *options)


def checked_alignment(
    features: Tensor, best_rbboxes: Tensor, spatial_scale: float, points: int
) -> tuple[Tensor, float, int]:
    check_tensor("best_rbboxes", best_rbboxes, ..., 5)
    check_one_device(("features", "best_rbboxes"), (features, best_rbboxes))
    (images, _, height, width), points = features.shape, checked_int("points", points)
    if points != 1 and points != 5:
        raise ValueError(f"points must be 1 or 5, got {points}")
    if unusual(images * height * width * points > 2**30, "more than 2**30 points"):
        raise ValueError(f"features must have at most 2**30 cells times points, got shape {list(features.shape)}")
    if unusual(best_rbboxes.numel() != images * height * width * 5, "another number of boxes than cells"):
        raise ValueError(
            f"best_rbboxes must have shape [{images}, {height}, {width}, 5], got {list(best_rbboxes.shape)}"
        )
    boxes = detached(best_rbboxes).reshape(images, height, width, 5)
    return boxes, checked_scale("spatial_scale", spatial_scale), points


@operator("deformable.feature_align", "B _ Y X, B Y X 5")
def _rotated_feature_align(features: Tensor, boxes: Tensor, scale: float, points: int) -> Tensor:
    return features.new_empty(features.shape)


@operator("deformable.feature_align", "B _ Y X, B Y X 5", kind="backward")
def rotated_feature_align_backward(
    grad: Tensor, boxes: Tensor, channels_last: bool, scale: float, points: int
) -> Tensor:
    return empty_features(grad, grad.shape, channels_last)


def _save_boxes(ctx: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.options = is_channels_last(inputs[0]), *inputs[2:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (rotated_feature_align_backward(grad, ctx.saved_tensors[0], *ctx.options),)


_rotated_feature_align.register_autograd(_differentiate, _save_boxes)
