"""Swapping tritonops into Ultralytics, which is imported only when the patch is made."""

from tritonops.patches._engine import Patch, patch_library
from tritonops.patches._libraries import Names


def patch_ultralytics(*, only: Names = None, skip: Names = None) -> Patch:
    """Makes Ultralytics' YOLO and RT-DETR use tritonops, in models built before or after the call.

    It replaces the assigner, the losses and NMS, and RT-DETR's matching and attention, here and in the processes that
    multi-GPU training starts. Weights and checkpoints are untouched. On a release that we haven't read, the assigner,
    the box loss, NMS and the attention are used while they agree with Ultralytics' own. The other parts are then left
    alone, with a warning.

    YOLO then runs on `task_aligned_assign`, `dense_box_loss` and `non_max_suppression`, and its loss of masks waits
    less. RT-DETR runs on `ms_deform_attn` and matches all layers in one `hungarian_match`, but keeps its own loss
    terms. If you override a piece of an assigner, box loss, criterion or matcher, only that one steps aside.

    Args:
        only: the short names of the parts to replace, among `"anchors"`, `"assigner"`, `"attention"`, `"box_loss"`,
            `"criterion"`, `"mask_iou"`, `"mask_loss"`, `"masks"`, `"nms"`.
        skip: those to leave alone.
    """
    return patch_library("ultralytics", only, skip)
