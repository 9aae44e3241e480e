"""Cases for RoIAlign of rotated boxes."""

from collections.abc import Callable
from math import inf, nan, pi
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator
from tritonops._cases.roi.inputs import BAD_CALLS, feature_map, invalid_rois, padding_rois, seeded_rois
from tritonops.compat import mmcv


def turned(rois: Tensor, angles: Tensor | float | None = None) -> Tensor:
    """Upright RoIs as (image index, cx, cy, w, h, radians), at seeded angles unless they are given."""
    index, low, high = rois.split([1, 2, 2], 1)
    if angles is None:
        angles = torch.empty(len(rois)).uniform_(-pi, pi, generator=generator())
    return torch.cat([index, (low + high) / 2, high - low, torch.as_tensor(angles).expand(len(rois))[:, None]], 1)


def _call(
    shape: tuple[int, ...], rois: Callable[[], Tensor], size: Any, **options: Any
) -> Callable[[], dict[str, Any]]:
    return lambda: {"input": feature_map(*shape), "rois": rois(), "output_size": size, "spatial_scale": 1.0, **options}


def _seeded(count: int, images: int, height: int, width: int) -> Callable[[], Tensor]:
    return lambda: turned(seeded_rois(count, images, height, width))


def _awkward() -> Tensor:
    """A point, a line, a negative width, one over the edge, and one far away."""
    boxes: list[list[float]] = [
        [2, 2, 0, 0, 1],
        [2, 1, 3, 0, 2],
        [2, 2, -3, 2, 0.5],
        [0, 0, 3, 3, pi / 2],
        [3e9, 3e38, 2, 2, 1],
    ]
    return torch.tensor([[0, *box] for box in boxes])


def _hostile() -> Tensor:
    odd = torch.tensor([[0, 2, 2, 1e9, 1, 0.3], [0, 2, 2, 1, 1, nan], [0, 2, 2, 1, 1, inf], [-1, 2, 2, 1, 1, nan]])
    return torch.cat([odd, torch.nn.functional.pad(torch.cat([padding_rois(), invalid_rois(1)[::2]]), (0, 1))])


ENTRIES = (
    Entry(
        mmcv.roi_align_rotated,
        (
            Sample("ordinary", _call((2, 3, 3, 5), _seeded(2, 2, 6, 10), (1, 2), spatial_scale=0.5, sampling_ratio=1)),
            Sample("adaptive", _call((1, 2, 4, 6), _seeded(2, 1, 4, 6), 2, aligned=False, clockwise=True)),
            Sample("awkward", _call((1, 2, 4, 5), _awkward, 1, sampling_ratio=2)),
            Sample("hostile", _call((1, 2, 3, 4), _hostile, 1)),
            Sample("several_blocks", _call((1, 70, 5, 3), _seeded(1, 1, 5, 3), (1, 9), sampling_ratio=1)),
            Sample("no_rois", _call((1, 2, 4, 4), lambda: torch.empty(0, 6), 2), launches=False),
            Sample("no_channels", _call((1, 0, 4, 4), _seeded(2, 1, 4, 4), 2), launches=False),
            Sample("no_cells", _call((1, 2, 0, 4), _seeded(2, 1, 4, 4), 2)),
            Sample("no_images", _call((0, 2, 4, 4), _seeded(2, 1, 4, 4), 2)),
        ),
        (
            *(bad for bad in BAD_CALLS if bad.argument != "boxes"),
            BadCall("rois", torch.ones(2, 5)),
            BadCall("sampling_ratio", 65),
            BadCall("aligned", "no", TypeError),
            BadCall("clockwise", None, TypeError),
        ),
        differentiable=("input",),
        stays_float32=("rois",),
    ),
)
