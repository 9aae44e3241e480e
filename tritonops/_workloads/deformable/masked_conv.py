"""Masked convolution beside a whole convolution that is masked afterwards."""

from torch import Tensor
from torch.nn import functional

from tritonops._cases.deformable.masked_conv import convolution
from tritonops._workloads.workload import Race, Workload
from tritonops.compat import mmcv


def _masked_conv() -> Race:
    def peer(features: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int]) -> Tensor:
        return functional.conv2d(features, weight, bias, padding=padding) * (mask > 0)

    arguments = tuple(convolution((1, 256, 100, 168), 80, (3, 3), (1, 1), 0.1).values())
    return Race(mmcv.masked_conv2d, peer, arguments, judge_in_float64=True)


WORKLOADS = (Workload("masked_conv2d", "GA-RetinaNet", "a tenth of 256 x 100 x 168", _masked_conv, peer="torch"),)
