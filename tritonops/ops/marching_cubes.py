"""Isosurfaces of voxel grids."""

import math
from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor, checked_flag, checked_float
from tritonops._core.dtypes import FLOATS, compute_dtype
from tritonops._core.wrapper import operator, unknown_size


def marching_cubes(
    vol_batch: Tensor, isolevel: float | None = None, return_local_coords: bool = True
) -> tuple[list[Tensor], list[Tensor]]:
    """PyTorch3D's `marching_cubes`: a triangle mesh of each volume's isosurface. It makes one host sync for the batch.

    Every grid edge that crosses the isolevel has one vertex, in the order of the edges. All triangles are kept, so a
    surface that stays inside the volume is closed. Normals point towards higher values; NaN counts as high.

    Args:
        vol_batch: `[N, D, H, W]`, indexed `[n, z, y, x]`.
        isolevel: the value on the surface. If `None`, the middle of the range of each volume's finite values.
        return_local_coords: map each axis to [-1, 1] instead of counting voxels.

    Returns:
        A list of vertices `[V, 3]` as `(x, y, z)`, float64 if `vol_batch` is and float32 otherwise, and a list of int64
        faces `[F, 3]`. The vertices are differentiable in `vol_batch`.
    """
    check_tensor("vol_batch", vol_batch, "N", "D", "H", "W", dtypes=FLOATS)
    if isolevel is not None:
        isolevel = checked_float("isolevel", isolevel)
        if abs(isolevel) == math.inf:
            raise ValueError(f"isolevel must be finite, got {isolevel}")
    vertices, faces, _, _, *sizes = _marching_cubes(
        vol_batch, isolevel, checked_flag("return_local_coords", return_local_coords)
    )
    if not sizes:
        return [], []
    if len(sizes) == 1:
        return [vertices], [faces]
    # Copies, so that a mesh doesn't hold the batch's memory, and autograd lets it be changed in place.
    return (
        [part.clone() for part in vertices.split_with_sizes([size.shape[0] for size in sizes])],
        [part.clone() for part in faces.split_with_sizes([size.shape[1] for size in sizes])],
    )


@operator("meshes.marching_cubes", "_ _ _ _", kind="mesh", syncs=True)
def _marching_cubes(volumes: Tensor, isolevel: float | None, local: bool) -> list[Tensor]:
    """All vertices, faces and crossed edges, the range whose middle is each isolevel, then each mesh's size.

    A size is the shape `[vertices, faces, 0]` of an empty tensor, which the host can read without another sync.
    """
    dtype, sizes = compute_dtype(volumes), [(unknown_size(), unknown_size()) for _ in range(volumes.shape[0])]
    vertices, faces = sum(size[0] for size in sizes), sum(size[1] for size in sizes)
    return [
        volumes.new_empty(vertices, 3, dtype=dtype),
        volumes.new_empty(faces, 3, dtype=torch.int64),
        volumes.new_empty(vertices, dtype=torch.int64),
        volumes.new_empty(volumes.shape[0], 2, dtype=dtype),
        *(volumes.new_empty(*size, 0, dtype=torch.uint8) for size in sizes),
    ]


@operator("meshes.marching_cubes", "V 3, B _ _ _, V, B 2", kind="backward")
def _marching_cubes_backward(grad: Tensor, volumes: Tensor, edges: Tensor, ranges: Tensor, local: bool) -> Tensor:
    """The gradient with the isolevels held fixed, before it is rounded to the volumes' type."""
    return grad.new_empty(volumes.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    volumes, isolevel, ctx.local = inputs
    ctx.level_moves = isolevel is None
    ctx.save_for_backward(volumes, output[2], output[3])
    ctx.mark_non_differentiable(output[3])
    ctx.set_materialize_grads(False)  # or autograd fills zeros the size of the faces and the edges


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None]:
    if grads[0] is None:
        return (None,)
    volumes, edges, ranges = ctx.saved_tensors
    grad = _marching_cubes_backward(grads[0], volumes, edges, ranges, ctx.local)
    if ctx.level_moves:
        # Raising the level is lowering every voxel. The lowest and the highest voxels each set half of the level.
        voxel_axes = (1, 2, 3)
        half = grad.sum(voxel_axes, keepdim=True) / -2
        for extreme in ranges.unbind(1):
            sets_level = volumes == extreme.view(-1, 1, 1, 1)
            grad = grad + sets_level * (half / sets_level.sum(voxel_axes, keepdim=True).clamp(min=1))
    return (grad.to(volumes.dtype),)


_marching_cubes.register_autograd(_differentiate, _save)
