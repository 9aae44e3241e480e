"""MMCV's RoIAlign, with the mean and with the maximum."""

from functools import partial
from typing import Any

from torch import Tensor

from tritonops._workloads.peers import torchvision
from tritonops._workloads.roi.roi_align import level, proposals
from tritonops._workloads.workload import Race, Workload, alone
from tritonops.compat import mmcv


def _roi_align() -> Race:
    peer = partial(torchvision.ops.roi_align, aligned=True)
    return Race(mmcv.roi_align, peer, (level(16), proposals(128, 224, 1), 7, 1 / 16), judge_in_float64=True)


def mmcv_pooling(*offset: Tensor) -> tuple[Any, ...]:
    return level(16), proposals(128, 224, 1), *offset, 7, 1 / 16


WORKLOADS = (
    Workload("compat.mmcv.roi_align", "Cascade R-CNN R50-FPN", "128 RoIs to 7 x 7, adaptive", _roi_align, wrt=(0,)),
    alone(
        "compat.mmcv.roi_align",
        "Faster R-CNN R50-FPN",
        "128 RoIs to 7 x 7, max",
        lambda: (*mmcv_pooling(), 0, "max"),
        (0,),
    ),
)
