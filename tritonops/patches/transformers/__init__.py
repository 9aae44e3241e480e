"""Swapping tritonops into Hugging Face Transformers, which is imported only when the patch is made."""

from tritonops.patches._engine import Patch, patch_library
from tritonops.patches._libraries import Names


def patch_transformers(*, only: Names = None, skip: Names = None) -> Patch:
    """Makes Transformers' DETRs and Mask2Former use tritonops, in models built before or after the call.

    It replaces deformable attention, and the matching and losses, which then never wait for the device. Weights,
    `state_dict`s and pickles are untouched. On a release that we haven't read, the attention and the matchers are used
    while they agree with Transformers' own, and a criterion that has changed is left alone, with a warning.

    The loss dict keeps its keys. Matching uses `hungarian_match`, or `linear_sum_assignment` in Mask2Former and
    RF-DETR's segmentation. Classes and boxes are handled for all layers together, and masks a layer at a time, to bound
    memory. A model still waits for its own checks of values, its uploads of shapes and its denoising queries, and for
    moving a new criterion to the device in each step.

    The number of objects that divides a loss is shared between processes as each criterion shares it: through
    Accelerate in DETR, Deformable DETR and Mask2Former, through `torch.distributed` in LW-DETR and RF-DETR, and not at
    all in RT-DETR and D-FINE.

    Args:
        only: the short names of the parts to replace, among `"assigner"`, `"attention"`, `"criterion"`, `"masks"`.
        skip: those to leave alone.
    """
    return patch_library("transformers", only, skip)
