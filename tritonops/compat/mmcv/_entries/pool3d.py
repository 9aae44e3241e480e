"""Entry points for pooling points in 3D boxes."""

import torch
from torch import Tensor

from tritonops._core.checks import check_one_device, check_tensor
from tritonops._core.dtypes import FLOATS, INTEGERS, compute_dtype
from tritonops.compat.mmcv._entries.common import add_to, check_upstream, chosen, entry, fill
from tritonops.ops.grouping import gather_points_backward
from tritonops.ops.roiaware_pool import MODES, pooled_with_indices
from tritonops.ops.roipoint_pool import roipoint_pool3d


@entry
def roipoint_pool3d_forward(
    xyz: Tensor, boxes3d: Tensor, pts_feature: Tensor, pooled_features: Tensor, pooled_empty_flag: Tensor
) -> None:
    check_tensor("pooled_features", pooled_features, "B", "M", "S", "3 + C")
    pooled, empty = roipoint_pool3d(xyz, pts_feature, boxes3d, pooled_features.shape[2])
    fill("pooled_features", pooled_features, pooled)
    fill("pooled_empty_flag", pooled_empty_flag, empty)


@entry
def roiaware_pool3d_forward(
    rois: Tensor, pts: Tensor, pts_feature: Tensor, argmax: Tensor, pts_idx_of_voxels: Tensor, pooled_features: Tensor,
    pool_method: int, *, margin: float = 0.0,
) -> None:  # fmt: skip
    """A cell's row of `pts_idx_of_voxels` gets its number of points, and then those. The `margin` is OpenPCDet's."""
    mode = chosen("pool_method", pool_method, *MODES)
    check_tensor("rois", rois, "R", 7)
    check_tensor("pts_idx_of_voxels", pts_idx_of_voxels, len(rois), "X", "Y", "Z", "P", dtypes=INTEGERS)
    _, *size, room = pts_idx_of_voxels.shape
    pooled, counts, _, winners, members = pooled_with_indices(rois, pts, pts_feature, size, room, mode, margin, True)
    fill("pooled_features", pooled_features, pooled)
    pts_idx_of_voxels[..., 0], pts_idx_of_voxels[..., 1:] = counts, members
    if mode == "max":
        fill("argmax", argmax, winners)


@entry
def roiaware_pool3d_backward(
    pts_idx_of_voxels: Tensor, argmax: Tensor, grad_out: Tensor, grad_in: Tensor, pool_method: int
) -> None:
    """It gets no boxes or points, so the gradient goes by the cells' lists. Finding their total length takes a sync."""
    takes_max = chosen("pool_method", pool_method, True, False)
    check_tensor("pts_idx_of_voxels", pts_idx_of_voxels, "R", "X", "Y", "Z", "P", dtypes=INTEGERS)
    check_tensor("grad_in", grad_in, "N", "C", dtypes=FLOATS)
    check_upstream("grad_out", grad_out, grad_in, *pts_idx_of_voxels.shape[:4], grad_in.shape[1])
    check_tensor("argmax", argmax, *grad_out.shape, dtypes=INTEGERS)
    check_one_device(("grad_in", "pts_idx_of_voxels", "argmax"), (grad_in, pts_idx_of_voxels, argmax))
    lists = pts_idx_of_voxels.flatten(0, 3)
    counts = lists[:, 0].long().clamp(0, lists.shape[1] - 1)
    cells = torch.repeat_interleave(counts)
    places = torch.arange(len(cells), device=cells.device) - (counts.cumsum(0) - counts)[cells]
    points, rows = lists[cells, places + 1, None], grad_out.flatten(0, 3)[cells].to(compute_dtype(grad_out))
    shares = rows.where(argmax.flatten(0, 3)[cells] == points, 0) if takes_max else rows / counts[cells, None]
    add_to("grad_in", grad_in, gather_points_backward(shares.T[None], points[None], None, len(grad_in))[0].T)
