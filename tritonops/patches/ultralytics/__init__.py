"""Swapping tritonops into Ultralytics, which is imported only when the patch is made."""

from tritonops.patches._engine import Patch, patch_library


def patch_ultralytics() -> Patch:
    """Makes Ultralytics' YOLO and RT-DETR use tritonops, in models built before or after the call.

    It replaces the assigner, the losses and NMS, and RT-DETR's matching and attention, here and in the processes that
    multi-GPU training starts. Weights and checkpoints are untouched. A part whose code isn't the code that its
    replacement was written for is left alone, with a warning. Patching again changes nothing.

    YOLO then runs on `task_aligned_assign`, `dense_box_loss` and `non_max_suppression`, and its losses of masks and
    keypoints wait less. RT-DETR runs on `ms_deform_attn` and matches all layers in one `hungarian_match`, but keeps its
    own loss terms. If you override a piece of an assigner, box loss, criterion or matcher, only that one steps aside.
    """
    return patch_library("ultralytics")
