"""Swapping tritonops into Roboflow's `rfdetr` package, which is imported only when the patch is made."""

from tritonops.patches._engine import Patch, patch_library
from tritonops.patches._libraries import Names


def patch_rfdetr(*, only: Names = None, skip: Names = None) -> Patch:
    """Makes Roboflow's RF-DETR use `ms_deform_attn`, in models built before or after the call.

    Weights, checkpoints and exported models are untouched. On a release that we haven't read, ours is used while it
    agrees with rfdetr's own. For Transformers' RF-DETR, use `patch_transformers`.

    Args:
        only: the short names of the parts to replace. There is one, `"attention"`.
        skip: those to leave alone.
    """
    return patch_library("rfdetr", only, skip)
