"""Content-aware upsampling."""

from collections.abc import Sequence

from torch import Tensor

from tritonops._core.checks import check_tensor, checked_int
from tritonops._core.dtypes import FLOATS
from tritonops._core.outputs import empty_gradient, empty_map_gradient
from tritonops._core.sizes import differ
from tritonops._core.wrapper import operator
from tritonops.ops._gradients import differentiate_wanted
from tritonops.ops._rois import check_pooled_features

MAX_FACTOR = 2**10  # of a mask's side and of the scale, whose squares the kernels count in 32 bits


def carafe(features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int) -> Tensor:
    """`mmcv.ops.carafe`: upsampling with predicted weights.

    Each output position is a weighted sum of the cells around the one that it lies in.

    `kernel_size` and `scale_factor` may be up to 1,024. Tensors that aren't contiguous are copied first.

    Args:
        features: `[N, C, H, W]`, of any floating-point type and layout. Cells off the map take no part.
        masks: `[N, group_size * kernel_size ** 2, H * scale_factor, W * scale_factor]`: for each group of channels, the
            weights in reading order.
        kernel_size: the side of a mask, an odd number.
        group_size: the number of groups, which divides `C`.
        scale_factor: how many times higher and wider the result is.

    Returns:
        `[N, C, H * scale_factor, W * scale_factor]` with the type of `features`. Differentiable in both tensors.
    """
    return _carafe(*checked_arguments(features, masks, kernel_size, group_size, scale_factor))


def checked_arguments(
    features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> tuple[Tensor, Tensor, int, int, int]:
    side, groups, scale = checked_options(kernel_size, group_size, scale_factor)
    check_pooled_features("features", features)
    images, channels, height, width = features.shape
    if differ(channels % groups, 0):
        raise ValueError(f"group_size must divide the {channels} channels of features, got {groups}")
    check_tensor("masks", masks, images, groups * side * side, height * scale, width * scale, dtypes=FLOATS)
    return features, masks, side, groups, scale


carafe_naive = carafe  # MMCV has two implementations of it


def checked_options(kernel_size: int, group_size: int, scale_factor: int) -> tuple[int, int, int]:
    side = checked_side("kernel_size", kernel_size)
    return side, checked_int("group_size", group_size, 1), checked_int("scale_factor", scale_factor, 1, MAX_FACTOR)


def checked_side(name: str, value: int) -> int:
    side = checked_int(name, value, 1, MAX_FACTOR)
    if side % 2 == 0:
        raise ValueError(f"{name} must be odd, got {side}")
    return side


@operator("deformable.carafe", "B _ _ _, B _ _ _")
def _carafe(features: Tensor, masks: Tensor, side: int, groups: int, scale: int) -> Tensor:
    return features.new_empty(*features.shape[:2], *masks.shape[2:])


@operator("deformable.carafe", "B C Y X, B C _ _, B _ Y X", kind="backward")
def carafe_backward(
    grad: Tensor, features: Tensor, masks: Tensor, side: int, groups: int, scale: int, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    return empty_map_gradient(features, wanted[0]), empty_gradient(masks, wanted[1])


differentiate_wanted(_carafe, carafe_backward, (0, 1))
