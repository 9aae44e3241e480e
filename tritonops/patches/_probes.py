"""Seeded inputs that the seams of several libraries are probed with. All are float32, on the CPU."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritonops.patches._engine.parts import Arguments


class Draw:
    """Random numbers of our own."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=self._generator, dtype=torch.float32)

    def labels(self, *shape: int, classes: int = 3) -> Tensor:
        return torch.randint(classes, shape, generator=self._generator)

    def centred(self, *shape: int, side: float = 64.0) -> Tensor:
        """`(cx, cy, w, h)` of boxes that overlap a lot, in a square."""
        return side * torch.cat([self(*shape, 2, low=0.3, high=0.7), self(*shape, 2, low=0.1, high=0.6)], -1)

    def boxes(self, *shape: int, side: float = 64.0) -> Tensor:
        return as_corners(self.centred(*shape, side=side))


def as_corners(centred: Tensor) -> Tensor:
    centres, sizes = centred.chunk(2, -1)
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def floats(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


def built(kind: type, **options: Any) -> Any:
    """With those of the options that this release takes."""
    taken = inspect.signature(kind).parameters
    return kind(**{name: value for name, value in options.items() if name in taken})


def half_overlapping() -> Tensor:
    """The IoU of the first two is exactly 1/2, that of the first and the third just more, and the last is apart."""
    return floats([[0, 0, 8, 8], [0, 0, 8, 4], [0, 3.9, 8, 8], [20, 20, 21, 21]])


def attention(_owner: Any = None) -> Iterator[Arguments]:
    """Locations are `[B, Q, heads, levels, points, 2]`, and some are outside their maps."""
    draw = Draw()
    for images, heads, points, shapes in (2, 2, 3, [(4, 6), (3, 2)]), (1, 3, 4, [(5, 3), (1, 2), (2, 2), (1, 1)]):
        samples, cells = (images, 5, heads, len(shapes), points), sum(height * width for height, width in shapes)
        yield {
            "value": draw(images, cells, heads, 4, low=-1).requires_grad_(),
            "value_spatial_shapes": torch.tensor(shapes),
            "sampling_locations": draw(*samples, 2, low=-0.3, high=1.3).requires_grad_(),
            "attention_weights": draw(*samples).requires_grad_(),
        }


def with_levels_joined(case: Arguments) -> Arguments:
    """Locations as `[B, Q, heads, levels * points, 2]`, and shapes as a list."""
    joined = {
        name: case[name].detach().flatten(3, 4).requires_grad_() for name in ("sampling_locations", "attention_weights")
    }
    return case | joined | {"value_spatial_shapes": case["value_spatial_shapes"].tolist()}
