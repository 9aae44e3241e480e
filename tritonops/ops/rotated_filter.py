"""Turned copies of a convolution's filters. The public function is in `tritonops.compat.mmcv`."""

from torch import Tensor

from tritonops._core.wrapper import operator


@operator("deformable.rotated_filter")
def active_rotated_filter(input: Tensor, indices: Tensor) -> Tensor:
    outputs, inputs, orientations, height, width = input.shape
    return input.new_empty(outputs * indices.shape[3], inputs * orientations, height, width)


@operator("deformable.rotated_filter")
def active_rotated_filter_backward(grad: Tensor, indices: Tensor) -> Tensor:
    orientations, height, width, rotations = indices.shape
    return grad.new_empty(grad.shape[0] // rotations, grad.shape[1] // orientations, orientations, height, width)


active_rotated_filter.register_autograd(
    lambda ctx, grad: (active_rotated_filter_backward(grad, *ctx.saved_tensors),),
    lambda ctx, inputs, _output: ctx.save_for_backward(inputs[1]),
)
