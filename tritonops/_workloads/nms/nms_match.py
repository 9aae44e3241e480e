"""The groups that NMS forms."""

from typing import Any

import torch

from tritonops._cases.inputs import clustered_boxes, distinct_scores
from tritonops._workloads.workload import alone


def _detections() -> tuple[Any, ...]:
    return torch.cat([clustered_boxes(1000), distinct_scores(1000)[:, None]], 1), 0.5


WORKLOADS = (alone("nms_match", "PISA Faster R-CNN", "1,000 boxes", _detections),)
