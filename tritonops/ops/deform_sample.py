"""The core of InternImage's DCNv3, and of DCNv4."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritonops._core.checks import check_tensor, checked_flag, checked_float
from tritonops._core.dtypes import FLOATS
from tritonops._core.wrapper import operator
from tritonops.kernels.deformable.outputs import empty_deform_sample_output, empty_gradients
from tritonops.ops import _onnx
from tritonops.ops._gradients import differentiate_wanted
from tritonops.ops.attention import check_counts
from tritonops.ops.deform_conv import Pair, checked_pair, output_side

MAX_SIDE = 2**22  # float32 then holds the centre of every cell, also at a tap's distance


def deform_sample(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    kernel_size: Pair,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    *,
    offset_scale: float = 1.0,
    softmax: bool = False,
    remove_center: bool = False,
) -> Tensor:
    """A weighted sum of moved taps for each group of channels, as in DCNv3 and DCNv4.

    A tap is read bilinearly at `centre + (tap + offset) * offset_scale`, where `centre` is the middle of a
    convolution's window, rounded down, and `tap` is counted from there. The `K` taps go down each column in turn.

    The map is zero beyond its edges. An offset that isn't finite gives NaN for its position and group.

    The number of groups follows from the shapes. The padded height and width may be up to 2**22, and an image may have
    up to 2**30 cells, and 2**30 samples for each group.

    Args:
        input: [B, H, W, groups * C]. The tensors may each have any floating-point type and layout.
        offset: [B, out_height, out_width, groups * K * 2], an (x, y) pair for each tap.
        weight: [B, out_height, out_width, groups * K].
        kernel_size: The taps, as (y, x) or one number for both.
        stride: The step between output positions, likewise.
        padding: The zeros on each side of the map, likewise.
        dilation: The step between taps, likewise.
        offset_scale: Scales the taps' distance from the centre, and their offsets. Its size is at most 2**22.
        softmax: Takes the softmax of each group's `K` weights first, as DCNv3's layer does and DCNv4's doesn't.
        remove_center: Leaves out the middle tap of a kernel with odd sides, so that `K` is one less.

    Returns:
        [B, out_height, out_width, groups * C], in the type of `input`, and differentiable in the three tensors.
    """
    window = kernel_size, stride, padding, dilation
    return _deform_sample(*checked_window(input, offset, weight, *window, offset_scale, softmax, remove_center))


def checked_window(
    input: Tensor, offset: Tensor, weight: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, dilation: Pair,
    offset_scale: float, softmax: bool, remove_center: bool,
) -> tuple[Any, ...]:  # fmt: skip
    """The operators' arguments."""
    kernel_size, stride = checked_pair("kernel_size", kernel_size, 1), checked_pair("stride", stride, 1)
    padding, dilation = checked_pair("padding", padding, 0), checked_pair("dilation", dilation, 1)
    offset_scale = checked_float("offset_scale", offset_scale, -MAX_SIDE, MAX_SIDE)
    softmax, remove_center = checked_flag("softmax", softmax), checked_flag("remove_center", remove_center)
    taps = kernel_size[0] * kernel_size[1]
    if remove_center and (taps % 2 == 0 or taps == 1):
        raise ValueError(f"remove_center needs a kernel_size with odd sides and several taps, got {kernel_size}")
    points = taps - int(remove_center)

    check_tensor("input", input, "B", "H", "W", "groups * C", dtypes=FLOATS)
    images, height, width, channels = input.shape
    rows = output_side(height, kernel_size[0], stride[0], padding[0], dilation[0], MAX_SIDE)
    columns = output_side(width, kernel_size[1], stride[1], padding[1], dilation[1], MAX_SIDE)
    check_tensor("weight", weight, images, rows, columns, "groups * K", dtypes=FLOATS)
    samples = weight.shape[3]
    if samples == 0 or samples % points != 0 or channels % (samples // points) != 0:
        raise ValueError(
            f"weight.shape[3] must be K = {points} times a number of groups that divides input's {channels} channels, "
            f"got {samples}"
        )
    check_tensor("offset", offset, images, rows, columns, 2 * samples, dtypes=FLOATS)
    check_counts("input", height * width, "weight", rows * columns * points)
    window = kernel_size, stride, padding, dilation
    return (input, offset, weight, *window, offset_scale, softmax, remove_center)


@operator("deformable.deform_sample", "B _ _ _, B Y X _, B Y X _", onnx=_onnx.deform_sample)
def _deform_sample(
    input: Tensor, offset: Tensor, weight: Tensor,
    kernel_size: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
    offset_scale: float, softmax: bool, remove_center: bool,
) -> Tensor:  # fmt: skip
    return empty_deform_sample_output(input, weight)


@operator("deformable.deform_sample", "B Y X C, B _ _ C, B Y X _, B Y X _", kind="backward")
def deform_sample_backward(
    grad: Tensor, input: Tensor, offset: Tensor, weight: Tensor,
    kernel_size: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
    offset_scale: float, softmax: bool, remove_center: bool, wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return empty_gradients((input, offset, weight), wanted)


differentiate_wanted(_deform_sample, deform_sample_backward, range(3))
