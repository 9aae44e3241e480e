"""DCNv3 and DCNv4: attention on one level, with a query at each output position and a head for each group."""

from collections.abc import Sequence

from torch import Tensor

from tritonops.kernels.deformable._samples import Window
from tritonops.kernels.deformable._sampling import Sampling, sample_gradients, sum_samples
from tritonops.kernels.deformable.outputs import empty_deform_sample_output, zero_gradients


def deform_sample(
    input: Tensor, offset: Tensor, weight: Tensor,
    kernel_size: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
    offset_scale: float, softmax: bool, remove_center: bool,
) -> Tensor:  # fmt: skip
    out = empty_deform_sample_output(input, weight)
    if out.numel():
        options = kernel_size, stride, padding, dilation, offset_scale, softmax, remove_center
        sum_samples(out, _sampling(input, offset, weight, *options))
    return out


def deform_sample_backward(
    grad: Tensor, input: Tensor, offset: Tensor, weight: Tensor,
    kernel_size: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
    offset_scale: float, softmax: bool, remove_center: bool, wanted: Sequence[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    if not input.numel():
        return zero_gradients((input, offset, weight), wanted)
    options = kernel_size, stride, padding, dilation, offset_scale, softmax, remove_center
    return sample_gradients(grad.contiguous(), _sampling(input, offset, weight, *options), *wanted)[:3]


def _sampling(
    input: Tensor, offset: Tensor, weight: Tensor,
    kernel_size: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
    offset_scale: float, softmax: bool, remove_center: bool,
) -> Sampling:  # fmt: skip
    """A permuted [B, C, H, W] map is copied, since every sample would read each channel from another cache line."""
    (images, height, width, channels), (_, rows, columns, samples) = input.shape, weight.shape
    taps = kernel_size[0] * kernel_size[1]
    points, left_out = (taps - 1, taps // 2) if remove_center else (taps, taps)
    (y_step, x_step), (y_gap, x_gap), (y_padding, x_padding) = stride, dilation, padding
    y_reach, x_reach = y_gap * (kernel_size[0] - 1) // 2, x_gap * (kernel_size[1] - 1) // 2
    window = Window(
        height * width, rows * columns, samples // points, 1, points, 0, height, width, columns, kernel_size[0],
        left_out, y_step, x_step, y_gap, x_gap, y_reach, x_reach, y_padding, x_padding,
    )  # fmt: skip
    maps = input.contiguous()
    return Sampling(window, images, channels // window.heads, maps, offset, weight, softmax, None, offset_scale)
