"""Assignment. The solvers race what DETRs do today: copy the costs to the host, run SciPy, and upload."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import tritonops
from tritonops._cases.assignment.hungarian import prediction
from tritonops._cases.assignment.linear_assignment import contested
from tritonops._cases.assignment.task_aligned import dense_head
from tritonops._cases.inputs import generator
from tritonops._workloads.peers import Library, torchvision
from tritonops._workloads.workload import Race, Workload, sweep

scipy = Library("scipy")


def solve_on_the_host(costs: Tensor) -> tuple[Tensor, ...]:
    pairs = [torch.stack([*map(torch.from_numpy, scipy.optimize.linear_sum_assignment(cost))]) for cost in costs.cpu()]
    return torch.stack(pairs, 1).to(costs.device).unbind()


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


def _solver(*shape: int, costs: Callable[..., Tensor] | None = None) -> Race:
    matrices = costs(*shape) if costs else torch.rand(shape, generator=generator())
    return Race(tritonops.linear_sum_assignment, solve_on_the_host, (matrices,))


def _hungarian() -> Race:
    arguments = prediction((7,), 300, [7, 3, 12, 5, 30, 1, 7, 18] * 2, 80)
    return Race(tritonops.hungarian_match, match_on_the_host, [*arguments.values()])


def _task_aligned(objects: int) -> Race:
    return Race(tritonops.task_aligned_assign, None, [*dense_head(16, 640, objects, 80).values()])


_Solver = partial(Workload, "linear_sum_assignment", peer="SciPy")
_Assigner = partial(Workload, "task_aligned_assign", "YOLO11", peer=None)
WORKLOADS = (
    _Solver("DINO R50", "14 x 900 queries x 100 objects", partial(_solver, 14, 900, 100)),
    _Solver(None, "14 x 900 x 100, all wanting the same queries", partial(_solver, 14, 900, 100, costs=contested)),
    *sweep(
        "linear_sum_assignment",
        "rows and columns",
        lambda n: _solver(1, n, n),
        [10, 30, 100, 300],
        [1000],
        peer="SciPy",
    ),
    Workload("hungarian_match", "RT-DETR R50", "7 layers x 16 images x 300 queries", _hungarian, peer="SciPy"),
    _Assigner("16 images x 8,400 anchors x 30 objects", partial(_task_aligned, 30)),
    _Assigner("16 images x 8,400 anchors x 300 objects", partial(_task_aligned, 300)),
)
