"""Turned copies of a convolution's filters."""

from torch import Tensor

from tritonops._core.checks import check_tensor
from tritonops._core.dtypes import FLOATS, INTEGERS
from tritonops._core.sizes import unusual
from tritonops._core.wrapper import operator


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
    return _active_rotated_filter(input, indices)


def check_filters(name: str, input: Tensor, indices: Tensor) -> None:
    check_tensor(name, input, "outputs", "inputs", "orientations", "kh", "kw", dtypes=FLOATS)
    check_tensor("indices", indices, *input.shape[2:], "rotations", dtypes=INTEGERS)
    if unusual(indices.numel() == 0, "no indices"):
        raise ValueError(f"indices must not be empty, got shape {list(indices.shape)}")
    if unusual(input.shape[0] * input.shape[1] > 2**30, "more than 2**30 filters"):
        raise ValueError(f"{name} must hold at most 2**30 filters, got shape {list(input.shape)}")


@operator("deformable.rotated_filter", "_ _ O Y X, O Y X _")
def _active_rotated_filter(input: Tensor, indices: Tensor) -> Tensor:
    outputs, inputs, orientations, height, width = input.shape
    return input.new_empty(outputs * indices.shape[3], inputs * orientations, height, width)


@operator("deformable.rotated_filter", "_ _ Y X, _ Y X _", kind="backward")
def active_rotated_filter_backward(grad: Tensor, indices: Tensor) -> Tensor:
    orientations, height, width, rotations = indices.shape
    return grad.new_empty(grad.shape[0] // rotations, grad.shape[1] // orientations, orientations, height, width)


_active_rotated_filter.register_autograd(
    lambda ctx, grad: (active_rotated_filter_backward(grad, *ctx.saved_tensors),),
    lambda ctx, inputs, _output: ctx.save_for_backward(inputs[1]),
)
