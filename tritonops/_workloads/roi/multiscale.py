"""RoIAlign on a pyramid beside torchvision, whose float64 run judges us."""

from functools import cache

from torch import Tensor

import tritonops
from tritonops._cases.inputs import IMAGE_SIZE
from tritonops._cases.roi.inputs import as_list
from tritonops._workloads.peers import torchvision
from tritonops._workloads.roi.roi_align import level, proposals
from tritonops._workloads.workload import Race, Workload


def _multiscale() -> Race:
    maps = {str(stride): level(stride) for stride in (4, 8, 16, 32)}
    pooler = cache(lambda: torchvision.ops.MultiScaleRoIAlign(list(maps), 7, 2))

    def ours(maps: dict[str, Tensor], boxes: list[Tensor]) -> Tensor:
        return tritonops.multiscale_roi_align(list(maps.values()), boxes, 7, [1 / 4, 1 / 8, 1 / 16, 1 / 32], 2)

    def peer(maps: dict[str, Tensor], boxes: list[Tensor]) -> Tensor:
        return pooler()(maps, boxes, [IMAGE_SIZE] * 2)

    return Race(ours, peer, (maps, as_list(proposals(1024, 32, 4), 2)), judge_in_float64=True)


WORKLOADS = (
    Workload("multiscale_roi_align", "Mask R-CNN R50-FPN", "1,024 RoIs on four levels", _multiscale, wrt=(0,)),
)
