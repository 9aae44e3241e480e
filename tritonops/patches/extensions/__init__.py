"""Standing in for the compiled modules of research code. Nothing of theirs is imported."""

import sys

from tritonops.patches._engine import Patch
from tritonops.patches._engine.patch import installation_of
from tritonops.patches._libraries import EXTENSIONS, Names, Selection


def patch_extensions(*, only: Names = None, skip: Names = None) -> Patch:
    """Supplies the compiled modules of Deformable DETR, detectron2, DCN, PointNet++, SAM 2, OpenPCDet and BEVFusion.

    Call it before importing those. Each is made when it is first imported, with the entry points of the real one on our
    operators, on any device. A real one that loads is left alone, unless it is named in `only`. An entry point that we
    lack raises when called.

    After `undo()` the names no longer import, and entry points that have been kept raise.

    Args:
        only: the modules to supply, by their import names: `"MultiScaleDeformableAttention"`, `"groundingdino._C"`,
            `"detectron2._C"`, `"DCNv3"`, `"DCNv4.ext"`, `"_ext"` (for DCNv2 alone), `"pointnet2_ops._ext"`,
            `"sam2._C"`, `"pcdet.ops.iou3d_nms.iou3d_nms_cuda"`, `"pcdet.ops.bev_pool.bev_pool_ext"`,
            `"pcdet.ops.pointnet2.pointnet2_batch.pointnet2_batch_cuda"`,
            `"pcdet.ops.pointnet2.pointnet2_stack.pointnet2_stack_cuda"`,
            `"pcdet.ops.roiaware_pool3d.roiaware_pool3d_cuda"`, `"pcdet.ops.roipoint_pool3d.roipoint_pool3d_cuda"`,
            `"pcdet.ops.ingroup_inds.ingroup_inds_cuda"`, `"projects.BEVFusion.bevfusion.ops.bev_pool.bev_pool_ext"`,
            `"projects.BEVFusion.bevfusion.ops.voxel.voxel_layer"`.
        skip: those not to supply.
    """
    from tritonops.patches.extensions._supply import Supply

    for finder in list(sys.meta_path):  # under `run`, its choice comes first
        getattr(finder, "hand_over_to_tritonops", bool)()
    supply, before, _ = installation_of(EXTENSIONS, Selection.checked(EXTENSIONS.kinds, only, skip), Supply)
    return Patch(supply, before)
