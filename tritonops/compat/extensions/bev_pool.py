"""`bev_pool_ext`, of which OpenPCDet and MMDetection3D's BEVFusion each have a copy.

The intervals only say which of the sorted points have equal coordinates, so they aren't read.
"""

from torch import Tensor

from tritonops._core.checks import check_tensor
from tritonops._core.dtypes import INTEGERS
from tritonops.compat.mmcv._entries.common import check_upstream
from tritonops.ops import bev_pool as ours

__all__ = ["bev_pool_backward", "bev_pool_forward"]


def bev_pool_forward(
    x: Tensor, geom_feats: Tensor, interval_lengths: Tensor, interval_starts: Tensor, b: int, d: int, h: int, w: int
) -> Tensor:
    """Its grid has the channels last."""
    return ours.bev_pool(x, geom_feats, b, d, h, w).movedim(1, 4).contiguous()


def bev_pool_backward(
    out_grad: Tensor, geom_feats: Tensor, interval_lengths: Tensor, interval_starts: Tensor,
    b: int, d: int, h: int, w: int,
) -> Tensor:  # fmt: skip
    check_tensor("geom_feats", geom_feats, "N", 4, dtypes=INTEGERS)
    check_upstream("out_grad", out_grad, geom_feats, *ours.checked_grid(b, d, h, w), "C")
    return ours.bev_pool_backward(out_grad.movedim(4, 1), geom_feats)
