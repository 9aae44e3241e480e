"""Seeded and hostile inputs for the RoI operators. RoIs are rows of (image index, x1, y1, x2, y2)."""

from math import inf, nan

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall
from tritonops._cases.inputs import generator


def feature_map(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(*shape, generator=generator(seed))


def ramp() -> Tensor:
    """[1, 1, 4, 4], holding 4y + x."""
    return torch.arange(16.0).view(1, 1, 4, 4)


def seeded_rois(count: int, images: int, height: int, width: int, seed: int = 0) -> Tensor:
    """[count, 5] sound RoIs in no order, from under a pixel to most of the image. Some reach past its edges."""
    rng = generator(seed)
    extent = torch.tensor([width, height], dtype=torch.float32)
    centres = torch.rand(count, 2, generator=rng) * extent
    halves = torch.empty(count, 2).uniform_(0.02, 0.45, generator=rng) * extent
    return torch.cat([torch.randint(images, (count, 1), generator=rng), centres - halves, centres + halves], 1)


def as_list(rois: Tensor, images: int) -> list[Tensor]:
    return [rois[rois[:, 0] == image, 1:] for image in range(images)]


def awkward_rois(height: int, width: int) -> Tensor:
    """Valid RoIs of image 0, on which torchvision is safe: empty, inverted, on the edges, around and off the map."""
    corners = [
        [2, 2, 2, 2],
        [1, 3, width - 1, 3],
        [width - 1, height - 1, 1, 1],
        [1, height - 2, 4, 1],
        [0, 0, width, height],
        [-1, -1, 0, 0],
        [width - 1, height - 1, width + 1, height + 1],
        [-width, -height, 2 * width, 2 * height],
        [-30, -30, -20, -20],
        [width + 1000, 0, width + 1004, 4],
    ]
    return torch.tensor([[0, *box] for box in corners], dtype=torch.float32)


def huge_rois() -> Tensor:
    """Valid RoIs of image 0 whose pixels can't be visited one by one, nor always counted in an integer."""
    corners = [
        [0, 0, 1e9, 1e9],
        [-1e9, -1e9, 1e9, 1e9],
        [-1e9, 1, 3, 3],
        [1e9, 1e9, -1e9, -1e9],
        [3e9, 3e9, 4e9, 4e9],
        [-1e30, 0, 1e30, 2],
    ]
    return torch.tensor([[0, *box] for box in corners], dtype=torch.float32)


def padding_rois() -> Tensor:
    """RoIs that give zeros, whatever their corners."""
    return torch.tensor([[-1, 0, 0, 2, 2], [-0.5, 0, 0, 2, 2], [-3e9, 0, 0, 2, 2], [-1, nan, 0, inf, 2]])


def invalid_rois(images: int) -> Tensor:
    """RoIs that give NaN."""
    bad_images = [[index, 0, 0, 2, 2] for index in (images, 2.0**32, inf, nan)]
    return torch.tensor([*bad_images, [0, nan, 0, 2, 2], [0, 0, -inf, 2, 2], [0, 0, 0, inf, 2], [0, 0, 0, 2, nan]])


def hostile_rois(images: int, height: int, width: int) -> Tensor:
    """Huge, padding and invalid RoIs between two sound ones. Never hand these to torchvision: it crashes."""
    first, last = seeded_rois(2, images, height, width).split(1)
    return torch.cat([first, huge_rois(), padding_rois(), invalid_rois(images), last])


# For the operators with torchvision's arguments.
BAD_CALLS = (
    BadCall("input", torch.ones(3, 4, 4)),
    BadCall("input", torch.ones(1, 4, 4, 4, dtype=torch.int32), TypeError),
    BadCall("boxes", torch.ones(1, 4)),
    BadCall("boxes", torch.ones(5)),
    BadCall("boxes", [torch.ones(1, 5)]),
    BadCall("boxes", []),
    BadCall("boxes", [torch.ones(1, 4)] * 3),
    BadCall("boxes", [torch.ones(1, 4), torch.ones(1, 4, device="meta")]),
    BadCall("boxes", [[0, 0, 2, 2]], TypeError),
    BadCall("boxes", None, TypeError),
    BadCall("output_size", 0),
    BadCall("output_size", (2, -1)),
    BadCall("output_size", (2, 2, 2)),
    BadCall("output_size", torch.tensor([2, 2, 2])),
    BadCall("output_size", torch.tensor([2.0, 2.0]), TypeError),
    BadCall("output_size", 2.0, TypeError),
    *(BadCall("spatial_scale", value) for value in (-1.0, inf, nan)),
    BadCall("spatial_scale", "1", TypeError),
)
