"""Cases for position-sensitive pooling."""

from collections.abc import Callable
from functools import partial
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.roi.inputs import BAD_CALLS, as_list, awkward_rois, feature_map, hostile_rois, seeded_rois
from tritonops.ops.ps_roi import deformable_psroi_pooling, ps_roi_align, ps_roi_pool, psroi_pooling

Make = Callable[[], dict[str, Any]]


def _torchvision(shape: tuple[int, ...], boxes: Callable[[], Any], output_size: Any, **options: Any) -> Make:
    return lambda: {"input": feature_map(*shape), "boxes": boxes(), "output_size": output_size, **options}


def _mxnet(shape: tuple[int, ...], rois: Callable[[], Tensor], bins: int, groups: int, **options: Any) -> Make:
    sizes = {"output_dim": shape[1] // groups**2, "pooled_size": bins, "group_size": groups}
    return lambda: {"data": feature_map(*shape), "rois": rois(), "spatial_scale": 0.5, **sizes, **options}


def _deformable(make: Make, classes: int = 1, parts: int = 0, samples: int = 2) -> dict[str, Any]:
    arguments = make()
    side = parts or arguments["pooled_size"]
    trans = feature_map(len(arguments["rois"]), 2 * classes, side, side, seed=1)
    return arguments | {"trans": trans, "part_size": parts, "sample_per_part": samples, "trans_std": 0.2}


def _odd_offsets() -> dict[str, Any]:
    arguments = _deformable(_mxnet((1, 2, 5, 6), partial(seeded_rois, 2, 1, 10, 12), 2, 1))
    arguments["trans"].view(-1)[::3] = torch.tensor([nan, inf, -inf, 3e38, -1e9, 0])
    return arguments


def _rois(count: int, images: int = 1, height: int = 8, width: int = 10) -> Callable[[], Tensor]:
    return partial(seeded_rois, count, images, height, width)


def _torchvision_samples() -> tuple[Sample, ...]:
    """RoIs keep clear of the last row and column, where `ps_roi_pool`'s gradient isn't torchvision's."""
    return (
        Sample("ordinary", _torchvision((1, 4, 7, 8), _rois(2), (1, 2), spatial_scale=0.5)),
        Sample("list", _torchvision((2, 6, 8, 9), lambda: as_list(seeded_rois(3, 2, 4, 5), 2), (3, 2))),
        Sample("several_blocks", _torchvision((1, 33, 12, 20), _rois(2, 1, 8, 13), 1)),
        Sample("awkward", _torchvision((1, 2, 6, 7), partial(awkward_rois, 6, 7), (2, 1)), peer_agrees=False),
        Sample("hostile", _torchvision((2, 2, 4, 5), partial(hostile_rois, 2, 4, 5), (1, 2)), peer_agrees=False),
        Sample("no_rois", _torchvision((1, 4, 4, 4), _rois(0), 2), launches=False),
        Sample("no_channels", _torchvision((1, 0, 4, 4), _rois(2), 2), launches=False),
        Sample("no_cells", _torchvision((1, 4, 0, 4), _rois(2, 1, 1, 4), 2), peer_agrees=False),
        Sample("no_images", _torchvision((0, 4, 4, 4), _rois(2), 2), peer_agrees=False),
    )


_MXNET_CALLS = {
    "ordinary": _mxnet((1, 2, 5, 6), _rois(1), 2, 1),
    "groups": _mxnet((2, 8, 5, 6), lambda: torch.tensor([[1, 1.2, 0.4, 8.7, 6.1], [0, 3, 2, 12, 9]]), 3, 2),
    "unused_groups": _mxnet((1, 9, 5, 6), _rois(1), 2, 3),
    "awkward": _mxnet((1, 1, 6, 7), partial(awkward_rois, 12, 14), 1, 1),
    "hostile": _mxnet((2, 1, 4, 5), partial(hostile_rois, 2, 8, 10), 1, 1),
    "no_rois": _mxnet((1, 4, 4, 4), _rois(0), 2, 2),
    "no_cells": _mxnet((1, 4, 4, 0), _rois(2, 1, 8, 1), 2, 2),
}
_TOO_WIDE = torch.ones(()).expand(1, 2, 1, 2**24 + 1)
_BAD_TORCHVISION_CALLS = (
    *BAD_CALLS,
    BadCall("input", torch.ones(1, 3, 4, 4)),
    BadCall("input", _TOO_WIDE),
    BadCall("output_size", (1, 2**15 + 1)),
)
_BAD_MXNET_CALLS = (
    BadCall("data", torch.ones(1, 3, 4, 4)),
    BadCall("data", torch.ones(2, 4, 4)),
    BadCall("data", _TOO_WIDE),
    BadCall("rois", torch.ones(1, 4)),
    BadCall("rois", [torch.ones(1, 4)], TypeError),
    *(BadCall("spatial_scale", value) for value in (-0.5, 1.5, nan)),
    *(BadCall(name, value) for name in ("output_dim", "group_size") for value in (-1, 3)),
    BadCall("pooled_size", 0),
    BadCall("pooled_size", 2**15 + 1),
    BadCall("pooled_size", (2, 2), TypeError),
)

# The four share their kernels. The deformable rule has the most code, so it comes first: it is the one that is
# compiled for every target.
ENTRIES = (
    Entry(
        deformable_psroi_pooling,
        (
            *(
                Sample(name, partial(_deformable, make), launches=name != "no_rois")
                for name, make in _MXNET_CALLS.items()
            ),
            Sample("classes_and_parts", partial(_deformable, _mxnet((1, 18, 5, 6), _rois(1), 3, 1), 2, 2, 3)),
            Sample("unused_parts", partial(_deformable, _MXNET_CALLS["ordinary"], 1, 6)),
            Sample("odd_offsets", _odd_offsets),
            Sample("no_trans", lambda: _MXNET_CALLS["ordinary"]() | {"trans": None, "no_trans": True}),
        ),
        (
            *_BAD_MXNET_CALLS,
            BadCall("group_size", 0),
            *(BadCall("trans", torch.ones(1, channels, 2, 2)) for channels in (0, 3, 6)),
            BadCall("trans", torch.ones(2, 2, 2, 2)),
            BadCall("trans", torch.ones(1, 2, 3, 3)),
            BadCall("trans", None, TypeError),
            BadCall("part_size", -1),
            *(BadCall("sample_per_part", value) for value in (0, 65)),
            BadCall("trans_std", 1.5),
            BadCall("no_trans", "no", TypeError),
        ),
        differentiable=("data", "trans"),
        stays_float32=("rois",),
    ),
    Entry(
        psroi_pooling,
        tuple(Sample(name, make, launches=name != "no_rois") for name, make in _MXNET_CALLS.items()),
        _BAD_MXNET_CALLS,
        differentiable=("data",),
        stays_float32=("rois",),
    ),
    Entry(
        ps_roi_align,
        (
            *_torchvision_samples(),
            Sample("fixed_grid", _torchvision((1, 2, 6, 7), partial(awkward_rois, 6, 7), (2, 1), sampling_ratio=3)),
            Sample(
                "hostile_fixed_grid",
                _torchvision((2, 1, 4, 5), partial(hostile_rois, 2, 4, 5), 1, sampling_ratio=2),
                peer_agrees=False,
            ),
        ),
        (*_BAD_TORCHVISION_CALLS, BadCall("sampling_ratio", 65), BadCall("sampling_ratio", 2.0, TypeError)),
        peer="torchvision.ops:ps_roi_align",
        differentiable=("input",),
        stays_float32=("boxes",),
    ),
    Entry(
        ps_roi_pool,
        _torchvision_samples(),
        _BAD_TORCHVISION_CALLS,
        peer="torchvision.ops:ps_roi_pool",
        differentiable=("input",),
        stays_float32=("boxes",),
    ),
)
