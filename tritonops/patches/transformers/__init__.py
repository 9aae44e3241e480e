"""Swapping tritonops into Hugging Face Transformers, which is imported only when the patch is made."""

from tritonops.patches._engine import Patch, patch_library


def patch_transformers() -> Patch:
    """Makes Transformers' DETRs and Mask2Former use tritonops, in models built before or after the call.

    It replaces deformable attention, and the matching and losses, which then never wait for the device. Weights,
    `state_dict`s and pickles are untouched. A part whose code isn't the code that its replacement was written for is
    left alone, with a warning. Patching again changes nothing.
    """
    return patch_library("transformers")
