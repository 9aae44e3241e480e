"""Swapping tritonops into MMCV and the detection libraries built on it, which only the patch imports."""

from tritonops.patches._engine import Patch, patch_library
from tritonops.patches._libraries import Names


def patch_mmcv(*, only: Names = None, skip: Names = None) -> Patch:
    """Makes `mmcv.ops` work without its compiled extension. Call it before importing mmdet, mmrotate or mmdet3d.

    MMCV's modules and registries stay in use, with our operators under them. One that we lack is left to the extension,
    and if there is none, raises by name when called. In MMDetection it also replaces the RoI extractor and the
    assigners. Weights and checkpoints are untouched. An extension that was built for another torch, and doesn't load,
    counts as none.

    MMDetection's own code still runs in these cases, and under export, tracing and `torch.func`:

    - `SingleRoIExtractor`, otherwise `multiscale_roi_align`: for layers that have hooks or aren't an averaging
      `RoIAlign`, strides that don't double, `roi_scale_factor`, and maps without `out_channels` channels. On mmcv-lite
      it stays fused under export, which its own code doesn't allow.
    - `MaxIoUAssigner`, otherwise `max_iou_assign`: it builds the IoU matrix if there are boxes to ignore, another IoU
      calculator such as MMRotate's, or `gt_max_assign_all=False`. Assigning from that matrix still makes no sync.
    - `HungarianAssigner` always computes its own costs, and `linear_sum_assignment` solves them on the device.

    The entry points of `mmcv._ext` read sizes from their tensors, which must therefore have the shapes that MMCV's
    Python gives them, and leave scratch tensors alone. For RoIAlign's maximum, `argmax_y` and `argmax_x` are only for
    the backward call: they number each winning sample, where MMCV stores its position.

    It also makes these repairs:

    - It imports mmdet, mmrotate and mmdet3d, and shows them the older MMCV and mmdet that they ask for. Their refusal
      of MMCV past 2.3, or of mmdet past 3.5, stands. It gives mmrotate a name that Python 3.10 removed.
    - MMEngine's loader also takes NumPy arrays of numbers or text, and `mmdet::` configs are found without
      `pkg_resources`.
    - Attention and the focal loss reach our operators on every device, not only on CUDA. So the heads of ImVoxelNet
      and FCAF3D may label the background -1 on every device.
    - `CARAFEPack` and the deformable RoI poolers take an empty batch.
    - `box_iou_rotated` and `box_iou_quadri` ignore the column of scores that MMRotate's evaluation passes.
    - That evaluation's spawned workers patch themselves. Other spawned processes are patched only if this call is at
      the top level of your script, or under `python -m tritonops run`.

    `undo()` puts the functions back, but what has been imported stays imported.

    Args:
        only: the short names of the parts to replace, among `"assigner"`, `"attention"`, `"convolution"`,
            `"focal_loss"`, `"iou"`, `"nms"`, `"points"`, `"roi"`.
        skip: those to leave alone.
    """
    return patch_library("mmcv", only, skip)
