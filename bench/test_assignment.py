"""Assignment. The solvers race what DETRs do today: copy the costs to the host, run SciPy, and upload."""

import pytest
import torch
from torch import Tensor

import tritonops
from bench.peers import optional, torchvision
from bench.race import Race
from bench.workloads import sweep, workload
from tritonops._cases.assignment.hungarian import prediction
from tritonops._cases.assignment.linear_assignment import contested
from tritonops._cases.assignment.task_aligned import dense_head
from tritonops._cases.inputs import generator

scipy = optional("scipy")


def solve_on_the_host(costs: Tensor) -> tuple[Tensor, ...]:
    pairs = [torch.stack([*map(torch.from_numpy, scipy.optimize.linear_sum_assignment(cost))]) for cost in costs.cpu()]
    return torch.stack(pairs, 1).to(costs.device).unbind()


def race_solver(race: Race, costs: Tensor) -> None:
    race(tritonops.linear_sum_assignment, solve_on_the_host, costs, peer_name="SciPy")


@workload("linear_sum_assignment", model="DINO R50", size="14 x 900 queries x 100 objects")
def test_solver(race: Race) -> None:
    race_solver(race, torch.rand(14, 900, 100, generator=generator()))


@workload("linear_sum_assignment", model=None, size="14 x 900 x 100, all wanting the same queries")
def test_contested_solver(race: Race) -> None:
    race_solver(race, contested(14, 900, 100))


@sweep("linear_sum_assignment", "rows and columns", [10, 30, 100, 300], large=[1000])
def test_solver_sweep(race: Race, size: int) -> None:
    race_solver(race, torch.rand(1, size, size, generator=generator()))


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


@workload("hungarian_match", model="RT-DETR R50", size="7 layers x 16 images x 300 queries")
def test_hungarian_match(race: Race) -> None:
    arguments = prediction((7,), 300, [7, 3, 12, 5, 30, 1, 7, 18] * 2, 80)
    race(tritonops.hungarian_match, match_on_the_host, *arguments.values(), peer_name="SciPy")


@workload("task_aligned_assign", model="YOLO11", size="16 images x 8,400 anchors x {objects} objects")
@pytest.mark.parametrize("objects", [30, 300])
def test_task_aligned_assign(race: Race, objects: int) -> None:
    race(tritonops.task_aligned_assign, None, *dense_head(16, 640, objects, 80).values())
