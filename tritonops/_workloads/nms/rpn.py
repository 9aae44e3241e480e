"""Proposals beside torchvision's region proposal network."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import tritonops
from tritonops._cases import inputs
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload

PYRAMID = [201600, 50400, 12600, 3150, 819]  # Faster R-CNN R50-FPN at 800 x 1344


def _rpn(limit: int) -> Race:
    sizes, limits = [inputs.IMAGE_SIZE] * 2, {"testing": limit}

    @cache
    def network() -> Any:
        rpn = torchvision.models.detection.rpn.RegionProposalNetwork
        return rpn(None, None, 0.7, 0.3, 256, 0.5, limits, limits, 0.7).eval()

    def ours(objectness: Tensor, deltas: Tensor, anchors: Tensor) -> Tensor:
        return tritonops.rpn_proposals(objectness, deltas, anchors, sizes, PYRAMID, limit, limit)[1]

    def peer(objectness: Tensor, deltas: Tensor, anchors: Tensor) -> Tensor:
        boxes = network().box_coder.decode(deltas.flatten(0, 1), [anchors] * 2).view_as(deltas)
        return torch.stack(network().filter_proposals(boxes, objectness, sizes, PYRAMID)[1])

    count = sum(PYRAMID)
    logits = (8 * inputs.distinct_scores(2 * count) - 8).view(2, count)
    deltas = 0.1 * torch.randn(2, count, 4, generator=inputs.generator())
    return Race(ours, peer, (logits, deltas, inputs.clustered_boxes(count)))


WORKLOADS = (
    Workload("rpn_proposals", "Faster R-CNN R50-FPN", "2 x 268,569 anchors to 1,000", partial(_rpn, 1000)),
    Workload("rpn_proposals", "Faster R-CNN R50-FPN", "2 x 268,569 anchors to 2,000", partial(_rpn, 2000)),
)
