"""DCNv3 and DCNv4: for each output position and group of channels, a weighted sum of the kernel's moved taps."""

from collections.abc import Sequence

import numpy as np

from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.deformable._sampling import Index, Sampling, gradients, weighted_sums


def deform_sample(
    input: Array, offset: Array, weight: Array,
    kernel_size: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
    offset_scale: float, softmax: bool, remove_center: bool,
) -> Array:  # fmt: skip
    call = _at_taps(input, offset, weight, kernel_size, stride, padding, dilation, offset_scale, softmax, remove_center)
    return weighted_sums(call).reshape(*weight.shape[:3], input.shape[3])


def deform_sample_backward(
    grad: Array, input: Array, offset: Array, weight: Array,
    kernel_size: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
    offset_scale: float, softmax: bool, remove_center: bool, wanted: Sequence[bool],
) -> tuple[Array, ...]:  # fmt: skip
    """The gradients of input, offset and weight. Those not `wanted` have no elements."""
    call = _at_taps(input, offset, weight, kernel_size, stride, padding, dilation, offset_scale, softmax, remove_center)
    flat = gradients(grad.reshape(*call.weights.shape[:2], input.shape[3]), call, wanted[0], wanted[1], wanted[2])
    arrays = zip(flat, (input, offset, weight), wanted, strict=True)
    return tuple(gradient.reshape(array.shape) if needed else gradient for gradient, array, needed in arrays)


def _at_taps(
    input: Array, offset: Array, weight: Array,
    kernel_size: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
    offset_scale: float, softmax: bool, remove_center: bool,
) -> Sampling:  # fmt: skip
    """As attention on one level, with a query at each output position and a head for each group."""
    (images, height, width, channels), (rows, columns) = input.shape, weight.shape[1:3]
    size, step, border, gap = (np.array(pair[::-1]) for pair in (kernel_size, stride, padding, dilation))  # as (x, y)
    reach = gap * (size - 1) // 2
    taps = np.indices(kernel_size[::-1]).reshape(2, -1).T * gap - reach
    if remove_center:
        taps = np.delete(taps, len(taps) // 2, 0)
    centres = np.indices((rows, columns)).reshape(2, -1).T[:, ::-1] * step - border + reach + 0.5

    def frame(index: Index) -> tuple[Array, Array]:
        return centres[index[1], None, None, None] + taps * offset_scale, np.full(2, offset_scale)

    groups = weight.shape[3] // len(taps)
    samples = images, rows * columns, groups, 1, len(taps)
    return Sampling(
        input.reshape(images, height * width, groups, channels // groups), np.array([[height, width]]), np.array([0]),
        offset.reshape(*samples, 2), weight.reshape(samples), frame, compute_type(input, offset, weight), softmax,
    )  # fmt: skip
