"""RoI max pooling, as Fast R-CNN's head calls it on one pyramid level."""

import tritonops
from tritonops._cases.roi.inputs import feature_map
from tritonops._workloads.peers import torchvision
from tritonops._workloads.roi.ps_roi import inner_proposals
from tritonops._workloads.roi.roi_align_max import mmcv_pooling
from tritonops._workloads.workload import Race, Workload, alone


def _roi_pool() -> Race:
    args = feature_map(2, 256, 100, 168), inner_proposals(512, 8), 7, 1 / 8
    return Race(tritonops.roi_pool, torchvision.ops.roi_pool, args)


WORKLOADS = (
    Workload("roi_pool", "Fast R-CNN with FPN", "up to 512 RoIs x 256 channels", _roi_pool, wrt=(0,)),
    alone("compat.mmcv.roi_pool", "Faster R-CNN R50-FPN", "128 RoIs to 7 x 7", mmcv_pooling, (0,)),
)
