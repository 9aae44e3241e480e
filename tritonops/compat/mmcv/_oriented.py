"""MMCV's layers for oriented detectors: R3Det's feature refinement, and the turned filters of S2ANet."""

from torch import Tensor

from tritonops._core.checks import check_one_device, check_tensor, checked_int, detached
from tritonops._core.dtypes import FLOATS, INTEGERS
from tritonops._core.sizes import unusual
from tritonops.ops import feature_align, rotated_filter
from tritonops.ops._rois import check_features, checked_scale


def rotated_feature_align(
    features: Tensor, best_rbboxes: Tensor, spatial_scale: float = 1 / 8, points: int = 1
) -> Tensor:
    """`mmcv.ops.rotated_feature_align`: adds to each cell the bilinear samples of the map at points of its box.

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
    return feature_align.rotated_feature_align(features, *options)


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


def active_rotated_filter(input: Tensor, indices: Tensor) -> Tensor:
    """`mmcv.ops.active_rotated_filter`: a turned copy of each filter for each rotation.

    Args:
        input: `[outputs, inputs, orientations, kh, kw]`, of any floating-point type.
        indices: integers `[orientations, kh, kw, rotations]`: where each entry of a filter goes, counted from 1. For
            each rotation they should be a permutation. One out of range is dropped, of equal ones the last wins, and an
            entry that none names is 0. As in MMCV, equal ones all get the gradient, the losers too.

    Returns:
        `[outputs * rotations, inputs * orientations, kh, kw]`. Differentiable in `input`.
    """
    check_filters("input", input, indices)
    return rotated_filter.active_rotated_filter(input, indices)


def check_filters(name: str, input: Tensor, indices: Tensor) -> None:
    check_tensor(name, input, "outputs", "inputs", "orientations", "kh", "kw", dtypes=FLOATS)
    check_tensor("indices", indices, *input.shape[2:], "rotations", dtypes=INTEGERS)
    if unusual(indices.numel() == 0, "no indices"):
        raise ValueError(f"indices must not be empty, got shape {list(indices.shape)}")
    if unusual(input.shape[0] * input.shape[1] > 2**30, "more than 2**30 filters"):
        raise ValueError(f"{name} must hold at most 2**30 filters, got shape {list(input.shape)}")
