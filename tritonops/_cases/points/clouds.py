"""Seeded clouds for the operators on neighbourhoods."""

import torch
from torch import Tensor

from tritonops._cases.inputs import generator


def lattice(*shape: int, cells: int = 6, seed: int = 0) -> Tensor:
    """[*shape, 3] small whole coordinates: exact in every type, and rich in equal points and equal distances."""
    return torch.randint(cells, (*shape, 3), generator=generator(seed)).float()


def room(*shape: int, seed: int = 0) -> Tensor:
    """[*shape, 3] points that fill 6 x 6 x 2.5 metres."""
    return torch.rand(*shape, 3, generator=generator(seed)) * torch.tensor([6, 6, 2.5])


def counts(*numbers: int) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int32)
