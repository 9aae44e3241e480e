"""Swapping tritonops into MMCV and the detection libraries built on it, which only the patch imports."""

from tritonops.patches._engine import Patch, patch_library


def patch_mmcv() -> Patch:
    """Makes `mmcv.ops` work without its compiled extension. Call it before importing mmdet, mmrotate or mmdet3d.

    MMCV's modules and registries stay in use, with our operators under them. One that we lack is left to the extension,
    and if there is none, raises by name when called. In MMDetection it also replaces the RoI extractor and the
    assigners. Weights and checkpoints are untouched. Patching again changes nothing.
    """
    return patch_library("mmcv")
