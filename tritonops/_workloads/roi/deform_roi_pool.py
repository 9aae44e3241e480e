"""Deformable RoI pooling."""

from tritonops._cases.roi.inputs import feature_map
from tritonops._workloads.roi.roi_align_max import mmcv_pooling
from tritonops._workloads.workload import alone

WORKLOADS = (
    alone(
        "deform_roi_pool",
        "Faster R-CNN DPool",
        "128 RoIs to 7 x 7",
        lambda: mmcv_pooling(feature_map(128, 2, 7, 7) / 2),
        (0, 2),
    ),
)
