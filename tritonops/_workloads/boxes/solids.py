"""Boxes in space, at the sizes of MMDetection3D's detectors."""

from tritonops._cases.boxes.solids import scans, solids
from tritonops._cases.inputs import distinct_scores
from tritonops._workloads.workload import alone

WORKLOADS = (
    *(
        alone(name, "PV-RCNN", "512 proposals x 40 objects", lambda: solids(552).split([512, 40]))
        for name in ("boxes_iou3d", "boxes_overlap_bev")
    ),
    alone(
        "diff_iou_rotated_3d", "FCAF3D", "1,000 pairs", lambda: solids(2000, per_object=2000).view(2, 1, -1, 7), (0, 1)
    ),
    *(
        alone(name, "FCAF3D", "1,000 boxes", lambda: (solids(1000), distinct_scores(1000), 0.5))
        for name in ("nms3d", "nms3d_normal")
    ),
    *(
        alone(f"points_in_boxes_{kind}", "VoteNet", "20,000 x 64 boxes", lambda: scans(1, 20_000, 64).values())
        for kind in ("part", "all", "cpu")
    ),
)
