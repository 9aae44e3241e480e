"""InternImage's `DCNv3`. Its version 1.0 has no `remove_center`."""

from typing import Any

from torch import Tensor

from tritonops._core.checks import check_tensor, checked_int
from tritonops.compat.mmcv._entries.common import check_upstream
from tritonops.ops.deform_sample import checked_window, deform_sample, deform_sample_backward

__all__ = ["dcnv3_backward", "dcnv3_forward"]


def dcnv3_forward(
    input: Tensor, offset: Tensor, mask: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int,
    pad_w: int, dilation_h: int, dilation_w: int, group: int, group_channels: int, offset_scale: float,
    im2col_step: int, remove_center: int = 0,
) -> Tensor:  # fmt: skip
    window = kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    return sampled(checked(input, offset, mask, window, group, group_channels, offset_scale, remove_center))


def dcnv3_backward(
    input: Tensor, offset: Tensor, mask: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int,
    pad_w: int, dilation_h: int, dilation_w: int, group: int, group_channels: int, offset_scale: float,
    grad_output: Tensor, im2col_step: int, remove_center: int = 0,
) -> list[Tensor]:  # fmt: skip
    window = kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    arguments = checked(input, offset, mask, window, group, group_channels, offset_scale, remove_center)
    return gradients(grad_output, arguments)


def checked(
    input: Tensor, offset: Tensor, mask: Tensor, window: tuple[int, ...], group: int, group_channels: int,
    offset_scale: float, remove_center: int, softmax: bool = False,
) -> tuple[Any, ...]:  # fmt: skip
    """Those of `deform_sample`. `window` has the kernel, the stride, the padding and the dilation, each as y and x."""
    check_tensor(
        "input", input, "B", "H", "W", checked_int("group", group, 1) * checked_int("group_channels", group_channels)
    )
    check_tensor("mask", mask, "B", "H", "W", group * taps_of(window, remove_center))
    pairs = zip(window[::2], window[1::2], strict=True)
    return input, offset, mask, *pairs, offset_scale, softmax, bool(remove_center)


def taps_of(window: tuple[int, ...], remove_center: int) -> int:
    return checked_int("kernel_h", window[0], 1) * checked_int("kernel_w", window[1], 1) - bool(remove_center)


def sampled(arguments: tuple[Any, ...]) -> Tensor:
    *positional, offset_scale, softmax, remove_center = arguments
    return deform_sample(*positional, offset_scale=offset_scale, softmax=softmax, remove_center=remove_center)


def gradients(grad_output: Tensor, arguments: tuple[Any, ...]) -> list[Tensor]:
    input, offset, *_ = arguments = checked_window(*arguments)
    check_upstream("grad_output", grad_output, input, *offset.shape[:3], input.shape[3])
    arguments += ([True] * 3,)
    return [*deform_sample_backward(grad_output, *arguments)]
