"""Swapping tritonops into torchvision. torchvision itself is imported only when the patch is made."""

from tritonops.patches._engine import Patch, patch_library
from tritonops.patches._libraries import Names


def patch_torchvision(*, only: Names = None, skip: Names = None) -> Patch:
    """Makes torchvision's operators and detectors use tritonops, in models built before or after the call.

    Weights and `state_dict`s are untouched. On a release that we haven't read, NMS, the overlaps, their losses, the
    focal loss and the assigners are used while they agree with torchvision's own. Any other method that has changed is
    left alone, with a warning.

    Operators are replaced in `torchvision.ops`, where its modules such as `RoIAlign` call them, and wherever
    `torchvision.models` imported them. Inside the detectors:

    - The R-CNNs, RetinaNet and FCOS check all images' target boxes at once.
    - The transform and `BoxCoder` do the same arithmetic without blocking uploads.
    - `MultiScaleRoIAlign` pools all levels in one pass.
    - The RPN uses `rpn_proposals`. It, `RoIHeads` and RetinaNet assign targets with `match_boxes`.
    - Sampling, and the choice of RoIs for masks and keypoints, count once for the whole batch.
    - `fastrcnn_loss` and RetinaNet's two losses take the whole batch at once.
    - `postprocess_detections` uses `nms_padded` on the whole batch, and masks are pasted by `paste_masks`.

    A model with its own `filter_proposals`, anchor generator, box coder, matcher, box similarity, sampler or level
    mapper keeps torchvision's method there, so that its own part still runs. Helpers that are plain torch already,
    such as `box_convert`, are not replaced.

    Args:
        only: the short names of the parts to replace, among `"assigner"`, `"box_loss"`, `"boxes"`, `"convolution"`,
            `"criterion"`, `"focal_loss"`, `"iou"`, `"masks"`, `"nms"`, `"proposals"`, `"roi"`, `"transform"`.
        skip: those to leave alone.
    """
    return patch_library("torchvision", only, skip)
