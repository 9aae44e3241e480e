"""Seeded inputs for the case table, the tests and the benchmarks."""

import torch
from torch import Tensor

IMAGE_SIZE = (800, 1344)


def generator(seed: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def clustered_boxes(count: int, seed: int = 0, *, per_object: int = 10, size: tuple[int, int] = IMAGE_SIZE) -> Tensor:
    """[count, 4] boxes in an image of `size`, scattered around objects as a detector's raw output is."""
    rng = generator(seed)
    objects = -(-count // per_object) or 1
    extent = torch.tensor(size[::-1], dtype=torch.float32)
    sides = extent.min() * torch.empty(objects, 1).uniform_(-3.9, -0.7, generator=rng).exp()
    sides = sides * torch.empty(objects, 2).uniform_(0.7, 1.4, generator=rng)
    corners = torch.rand(objects, 2, generator=rng) * (extent - sides)
    owner = torch.randint(objects, (count,), generator=rng)
    noise = (0.1 * torch.randn(count, 4, generator=rng)).clamp(-0.4, 0.4) * sides[owner].repeat(1, 2)
    return (torch.cat([corners, corners + sides], 1)[owner] + noise).clamp(min=0)


def grid_boxes(count: int, seed: int = 0, *, cells: int = 12) -> Tensor:
    """[count, 4] boxes with small whole coordinates: exact in every type, and rich in equal edges and equal IoUs."""
    rng = generator(seed)
    corners = torch.randint(cells, (count, 2), generator=rng)
    return torch.cat([corners, corners + torch.randint(1, 7, (count, 2), generator=rng)], 1).float()


def distinct_scores(count: int, seed: int = 0) -> Tensor:
    return (torch.randperm(count, generator=generator(seed)) + 1) / (count + 1)


def labels(count: int, classes: int, seed: int = 0) -> Tensor:
    return torch.randint(classes, (count,), generator=generator(seed))


def chain(count: int) -> tuple[Tensor, Tensor]:
    """Boxes and scores where each box overlaps only its neighbours by more than 0.5: parallel NMS's worst case."""
    step = torch.arange(count, dtype=torch.float32)
    return step[:, None] * torch.tensor([2.0, 0, 2, 0]) + torch.tensor([0.0, 0, 8, 8]), count - step


def spoiled(tensor: Tensor, share: float = 0.1, seed: int = 0) -> Tensor:
    """A copy in which about `share` of the values are NaN, infinite or huge."""
    rng = generator(seed)
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, -3e38])[torch.randint(5, tensor.shape, generator=rng)]
    return torch.where(torch.rand(tensor.shape, generator=rng) < share, odd, tensor)
