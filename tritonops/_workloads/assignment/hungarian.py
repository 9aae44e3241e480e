"""A DETR's matching beside costs in torch and SciPy's solver on the host."""

import torch
from torch import Tensor

import tritonops
from tritonops._cases.assignment.hungarian import prediction
from tritonops._workloads.assignment.linear_assignment import scipy
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload


def match_on_the_host(logits: Tensor, boxes: Tensor, labels: Tensor, truth: Tensor, counts: Tensor) -> Tensor:
    matches = torch.full((*logits.shape[:2], labels.shape[1]), -1)
    for image, count in enumerate(counts.tolist()):
        p, box, target = logits[:, image].sigmoid()[..., labels[image, :count]], boxes[:, image], truth[image, :count]
        focal = 0.75 * p**2 * (1 - p + 1e-8).log() - 0.25 * (1 - p) ** 2 * (p + 1e-8).log()
        corners = (torchvision.ops.box_convert(each, "cxcywh", "xyxy") for each in (box.flatten(0, 1), target))
        giou = torchvision.ops.generalized_box_iou(*corners).view(p.shape)
        for layer, cost in enumerate((2 * focal + 5 * torch.cdist(box, target, p=1) - 2 * giou).cpu()):
            queries, targets = scipy.optimize.linear_sum_assignment(cost)
            matches[layer, image, targets] = torch.from_numpy(queries)
    return matches.to(logits.device)


def _hungarian() -> Race:
    arguments = prediction((7,), 300, [7, 3, 12, 5, 30, 1, 7, 18] * 2, 80)
    return Race(tritonops.hungarian_match, match_on_the_host, [*arguments.values()])


WORKLOADS = (
    Workload("hungarian_match", "RT-DETR R50", "7 layers x 16 images x 300 queries", _hungarian, peer="SciPy"),
)
