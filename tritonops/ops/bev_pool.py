"""Camera features summed into a bird's-eye grid."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritonops._core.checks import check_one_device, check_tensor, checked_int
from tritonops._core.dtypes import FLOATS, INTEGERS
from tritonops._core.wrapper import operator
from tritonops.ops._clouds import MAX_COUNT, check_count


def bev_pool(feats: Tensor, coords: Tensor, B: int, D: int, H: int, W: int) -> Tensor:
    """BEVFusion's `bev_pool`: sums the features of the points in each cell of a grid.

    The points may come in any order, and those off the grid are dropped, so they needn't be filtered first. Both passes
    repeat bit for bit.

    Args:
        feats: `[N, C]`.
        coords: integers `[N, 4]`: each point's place along H, W, D and B, in that order.
        B: the number of samples.
        D: the grid's cells upwards.
        H: its rows.
        W: its columns. There may be 2³⁰ cells in all.

    Returns:
        `[B, C, D, H, W]` with the type of `feats`. Differentiable in `feats`.
    """
    check_tensor("feats", feats, "N", "C", dtypes=FLOATS)
    check_tensor("coords", coords, feats.shape[0], 4, dtypes=INTEGERS)
    check_count("feats", feats.shape[0], "points")
    check_one_device(("feats", "coords"), (feats, coords))
    return _bev_pool(feats, coords, checked_grid(B, D, H, W))


def checked_grid(*sides: int) -> list[int]:
    size = [checked_int(name, side, 0, MAX_COUNT) for name, side in zip("BDHW", sides, strict=True)]
    check_count("the grid of B, D, H and W", math.prod([max(side, 1) for side in size]), "cells")
    return size


@operator("points.bev_pool", "N _, N 4")
def _bev_pool(feats: Tensor, coords: Tensor, size: Sequence[int]) -> Tensor:
    """[N, C] to [B, C, D, H, W], where `size` is (B, D, H, W)."""
    return feats.new_empty(size[0], feats.shape[1], *size[1:])


@operator("points.bev_pool", "_ _ _ _ _, _ 4", kind="backward")
def bev_pool_backward(grad: Tensor, coords: Tensor) -> Tensor:
    return grad.new_empty(coords.shape[0], grad.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


_bev_pool.register_autograd(lambda ctx, grad: (bev_pool_backward(grad, *ctx.saved_tensors),), _save)
