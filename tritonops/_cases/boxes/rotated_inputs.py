"""Seeded rotated boxes, as (cx, cy, w, h, angle)."""

import math

import torch
from torch import Tensor

from tritonops._cases.inputs import IMAGE_SIZE, generator, grid_boxes


def rotated_boxes(count: int, seed: int = 0, *, per_object: int = 10, size: tuple[int, int] = IMAGE_SIZE) -> Tensor:
    """[count, 5] in radians, scattered around long objects as an aerial detector's raw output is."""
    rng = generator(seed)
    objects = -(-count // per_object) or 1
    centres = torch.rand(objects, 2, generator=rng) * torch.tensor(size[::-1])
    widths = min(size) * torch.empty(objects, 1).uniform_(-3.5, -1.2, generator=rng).exp()
    heights = widths * torch.empty(objects, 1).uniform_(0.2, 1, generator=rng)
    angles = math.pi * (torch.rand(objects, 1, generator=rng) - 0.5)
    spread = torch.cat([heights, heights, widths, heights, torch.ones(objects, 1)], 1)
    owner = torch.randint(objects, (count,), generator=rng)
    noise = (0.15 * torch.randn(count, 5, generator=rng)).clamp(-0.6, 0.6) * spread[owner]
    return torch.cat([centres, widths, heights, angles], 1)[owner] + noise


def rotated_grid_boxes(count: int, seed: int = 0, *, cells: int = 6) -> Tensor:
    """[count, 5] with small whole numbers and three angles: rich in edges that coincide and in equal IoUs."""
    corners = grid_boxes(count, seed, cells=cells)
    angles = torch.randint(-1, 2, (count, 1), generator=generator(seed + 1))
    return torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2], angles], 1)


def in_degrees(boxes: Tensor) -> Tensor:
    """MMCV's clockwise radians as torchvision's "cxcywhr"."""
    return torch.cat([boxes[..., :4], -boxes[..., 4:].rad2deg()], -1)
