"""Seeded boxes with points in and around them, for the poolings."""

import torch
from torch import Tensor

from tritonops._cases.inputs import generator
from tritonops._cases.points.clouds import lattice
from tritonops._cases.points.voxelization import scan

CAR = torch.tensor([3.9, 1.6, 1.56])


def street(points: int, boxes: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """A scan with a quarter of its points on 8 cars, most on the nearest, and proposals that crowd on the cars."""
    rng, distance = generator(seed), 6 * 1.3 ** torch.arange(8.0)
    bearing, yaw = torch.rand(2, 8, generator=rng) - 0.5
    bottoms = torch.stack([distance * bearing.cos(), distance * bearing.sin(), torch.full((8,), -1.7)], 1)
    cars = torch.cat([bottoms, CAR.expand(8, 3), 6 * yaw[:, None]], 1)

    own = cars[torch.multinomial(distance**-2, points + 1, True, generator=rng)[1:]]
    shares = torch.rand(points, 3, generator=rng)
    shares.scatter_(1, torch.randint(2, (points, 1), generator=rng), 0.03)  # a lidar sees two faces
    along, across, up = ((shares - torch.tensor([0.5, 0.5, 0])) * CAR).unbind(1)
    cos, sin = own[:, 6].cos(), own[:, 6].sin()
    on_cars = own[:, :3] + torch.stack([along * cos - across * sin, along * sin + across * cos, up], 1)
    cloud = on_cars.where(torch.rand(points, 1, generator=rng) < 0.25, scan(points, seed + 1)[:, :3])
    return cloud, cars[torch.arange(boxes) % 8] + 0.1 * torch.randn(boxes, 7, generator=rng)


def blocks(points: int, boxes: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Whole numbers without a turn: exact in every type, with many points on faces and on the borders of cells."""
    centres, sides = lattice(boxes, cells=2, seed=seed + 1), 2 * lattice(boxes, cells=2, seed=seed + 2) + 4
    return lattice(points, cells=5, seed=seed), torch.cat([centres, sides, torch.zeros(boxes, 1)], 1)


def odd_boxes() -> Tensor:
    """A flat box, negative sides, each number not finite in turn, a huge box and a sound one, around `blocks`."""
    boxes = torch.tensor([2.0, 2, 1, 4, 3, 2, 0.5]).repeat(12, 1)
    boxes[0, 5], boxes[1, 5], boxes[2, 3], boxes[10, 3:6] = 0, -2, -4, 3e38
    boxes[3:10].diagonal().copy_(torch.tensor([torch.nan, torch.inf] * 3 + [-torch.inf]))
    return boxes


def distinct_features(*shape: int) -> Tensor:
    count = torch.Size(shape).numel()
    return 4 * (torch.randperm(count, generator=generator()).view(shape) + 0.5) / max(count, 1) - 2
