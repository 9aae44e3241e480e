"""The features of points, reduced over each voxel."""

from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import check_choice, check_one_device, check_tensor
from tritonops._core.dtypes import FLOATS, INTEGERS
from tritonops._core.sizes import unusual
from tritonops._core.wrapper import operator, unknown_size


def dynamic_scatter(feats: Tensor, coors: Tensor, reduce_type: str = "max") -> tuple[Tensor, Tensor]:
    """`mmcv.ops.dynamic_scatter`: reduces the features of each voxel's points. Those have the same coordinates.

    Of equal maxima the first point gets the gradient, and NaN never wins. Both passes repeat bit for bit.

    A voxel that has only NaN has the maximum `-inf`. A sum or a mean is finite whenever the result fits its type, even
    if a partial sum doesn't. It makes one host sync, and a second if a coordinate needs more than `63 // D` bits.

    Args:
        feats: `[N, C]`, of any floating-point type.
        coors: integers `[N, D]`. A point with a negative coordinate belongs to no voxel.
        reduce_type: `"max"`, `"sum"` or `"mean"`.

    Returns:
        The voxels' features `[M, C]` and coordinates `[M, D]`, in the types of the arguments, and in ascending order of
        the coordinates, the first column first. Differentiable in `feats`.
    """
    return scatter_points(feats, coors, reduce_type)[:2]


def scatter_points(feats: Tensor, coors: Tensor, reduce_type: str = "max") -> tuple[Tensor, Tensor, Tensor]:
    """The two results of `dynamic_scatter`, and as int32 `[N]` each point's row in them, or -1."""
    return scatter_with_spans(feats, coors, reduce_type)[:3]


def scatter_with_spans(feats: Tensor, coors: Tensor, reduce_type: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check_tensor("feats", feats, "N", "C", dtypes=FLOATS)
    check_tensor("coors", coors, feats.shape[0], "D", dtypes=INTEGERS)
    check_one_device(("feats", "coors"), (feats, coors))
    check_choice("reduce_type", reduce_type, ("max", "sum", "mean"))
    if unusual(coors.shape[1] == 0, "points without coordinates"):
        raise ValueError(f"coors must have at least one column, got shape {list(coors.shape)}")
    if unusual(feats.shape[0] > 2**30, "more than 2**30 points"):
        raise ValueError(f"feats must hold at most 2**30 points, got shape {list(feats.shape)}")
    return _scatter_points(feats, coors, reduce_type)[:4]


@operator("points.scatter", "N _, N _", syncs=True)
def _scatter_points(feats: Tensor, coors: Tensor, reduce_type: str) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The last two are for the gradient: where each voxel begins and ends among the points once they are sorted, and
    the point that gave each maximum, or -1.
    """
    voxels, (points, channels) = unknown_size(), feats.shape
    return (
        feats.new_empty(voxels, channels),
        coors.new_empty(voxels, coors.shape[1]),
        coors.new_empty(points, dtype=torch.int32),
        coors.new_empty(voxels, 2, dtype=torch.int32),
        coors.new_empty(voxels, channels if reduce_type == "max" else 0, dtype=torch.int32),
    )


@operator("points.scatter", "M C, _, M 2, M C", kind="backward")
def scatter_points_backward(grad: Tensor, owners: Tensor, spans: Tensor | None, winners: Tensor | None) -> Tensor:
    """Of a mean if there are `spans`, of a maximum if there are `winners`, and otherwise of a sum."""
    return grad.new_empty(owners.shape[0], grad.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    reduce_type, (owners, spans, winners) = inputs[2], output[2:]
    ctx.save_for_backward(owners, spans if reduce_type == "mean" else None, winners if reduce_type == "max" else None)
    ctx.set_materialize_grads(False)  # or autograd fills a gradient for each of the indices with zeros


def _differentiate(ctx: Any, grad: Tensor | None, *_index_grads: None) -> tuple[Tensor | None]:
    return (None if grad is None else scatter_points_backward(grad, *ctx.saved_tensors),)


_scatter_points.register_autograd(_differentiate, _save)
