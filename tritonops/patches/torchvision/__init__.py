"""Swapping tritonops into torchvision. torchvision itself is imported only when the patch is made."""

from tritonops.patches._engine import Patch, patch_library


def patch_torchvision() -> Patch:
    """Makes torchvision's operators and detectors use tritonops, in models built before or after the call.

    Weights and `state_dict`s are untouched. A part whose torchvision code isn't the code that its replacement was
    written for is left alone, with a warning. Patching again changes nothing.
    """
    return patch_library("torchvision")
