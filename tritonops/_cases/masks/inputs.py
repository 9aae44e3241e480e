"""Seeded masks and their logits."""

import torch
from torch import Tensor

from tritonops._cases.inputs import clustered_boxes, generator


def logits(count: int, height: int, width: int, seed: int = 0, *, per_object: int = 3) -> Tensor:
    """Ellipses with ragged edges, scattered around objects as a detector's are, and a rare speck far from them."""
    boxes = clustered_boxes(count, seed, per_object=per_object, size=(height, width))[:, :, None, None]
    centre, half = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2 + 2
    x, y = torch.arange(width), torch.arange(height)[:, None]
    distance = ((x - centre[:, 0]) / half[:, 0]).hypot((y - centre[:, 1]) / half[:, 1])
    return (8 * (1 - distance)).clamp(min=-4.5) + torch.randn(count, height, width, generator=generator(seed))


def noise(count: int, height: int, width: int, share: float = 0.5, seed: int = 0) -> Tensor:
    return torch.rand(count, height, width, generator=generator(seed)) < share


def extremes(height: int, width: int) -> Tensor:
    """An empty mask, a full one, and two of one pixel: the first and the last."""
    masks = torch.zeros(4, height, width, dtype=torch.bool)
    masks[1], masks[2, :1, :1], masks[3, -1:, -1:] = True, True, True
    return masks


def spiral(height: int, width: int) -> Tensor:
    """[1, height, width]: a line one pixel wide that winds inwards, with one clear pixel between its turns."""
    y, x = torch.arange(height)[:, None], torch.arange(width)
    ring = torch.minimum(torch.minimum(y, height - 1 - y), torch.minimum(x, width - 1 - x))
    # Below its top left corner each ring is cut, and bridged to the next one inside it.
    return ((ring % 2 == 0) ^ ((y == x + 1) & (x == ring)))[None]
