"""Cases for deformable convolution."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator, spoiled
from tritonops.compat import mmcv
from tritonops.ops.deform_conv import deform_conv2d

Pair = tuple[int, int]


def convolution(
    shape: tuple[int, int, int, int],
    outputs: int,
    kernel: Pair,
    *,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
    groups: int = 1,
    offset_groups: int = 1,
    spread: float = 1.0,
) -> dict[str, Any]:
    """Seeded arguments, in the signature's order. Offsets are odd 128ths: exact in sums, and clear of the kinks."""
    rng = generator()
    images, channels, *sides = shape
    size = [(sides[i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1 for i in range(2)]
    taps = offset_groups * kernel[0] * kernel[1]
    weight = torch.randn(outputs, channels // groups, *kernel, generator=rng)
    return {
        "input": torch.randn(shape, generator=rng),
        "offset": ((64 * spread * torch.randn(images, 2 * taps, *size, generator=rng)).floor() + 0.5) / 64,
        "weight": weight / weight.shape[1:].numel() ** 0.5,
        "bias": torch.randn(outputs, generator=rng),
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "mask": torch.rand(images, taps, *size, generator=rng),
    }


def towards(arguments: dict[str, Any], y: Tensor, x: Tensor) -> Tensor:
    """The offsets of a 1 x 1 convolution that move each position's sample to (y, x), which broadcast."""
    images, channels, rows, columns = arguments["offset"].shape
    shape = images, channels // 2, rows, columns
    moves = (y - torch.arange(rows)[:, None]).expand(shape), (x - torch.arange(columns)).expand(shape)
    return torch.stack(moves, 2).flatten(1, 2)


def _crowded() -> dict[str, Any]:
    arguments = convolution((1, 2, 7, 6), 2, (1, 1), offset_groups=2)
    return arguments | {"offset": towards(arguments, torch.tensor(1.25), torch.tensor(2.625))}


def _version_1() -> dict[str, Any]:
    arguments = convolution((1, 3, 4, 4), 2, (3, 3))
    return {name: arguments[name] for name in ("input", "offset", "weight")}


def _with_offsets(change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    arguments = convolution((1, 2, 3, 4), 2, (2, 2), padding=(1, 1))
    return arguments | {"offset": change(arguments["offset"])}


_UNEVEN: dict[str, Any] = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}


def _grouped(*names: str, **options: Any) -> dict[str, Any]:
    arguments = convolution((1, 2, 2, 3), 2, (1, 2), groups=2, offset_groups=2, spread=0.5)
    return {name: arguments[name] for name in names} | {"groups": 2, "deform_groups": 2, **options}


_BAD_GROUPS = (BadCall("groups", 1), BadCall("deform_groups", 1), BadCall("deform_groups", 2.0, TypeError))


ENTRIES = (
    Entry(
        deform_conv2d,
        (
            Sample("ordinary", partial(convolution, (2, 2, 2, 3), 3, (1, 2), spread=0.5)),
            Sample("version_1", _version_1),
            Sample("groups", partial(convolution, (2, 6, 3, 4), 4, (3, 2), groups=2, offset_groups=3, **_UNEVEN)),
            Sample("depthwise", partial(convolution, (1, 3, 3, 3), 6, (2, 2), groups=3)),
            Sample("whole_offsets", partial(_with_offsets, torch.round)),
            Sample("crowded", _crowded, own_kernels=True),
            Sample("hostile", partial(_with_offsets, spoiled), peer_agrees=False),
            Sample("several_blocks", partial(convolution, (1, 70, 3, 6), 2, (1, 3))),
            Sample("no_images", partial(convolution, (0, 2, 3, 3), 2, (2, 2)), launches=False),
            Sample("no_channels", partial(convolution, (1, 0, 3, 3), 2, (2, 2)), peer_agrees=False, launches=False),
            Sample("no_outputs", partial(convolution, (1, 2, 3, 3), 0, (2, 2)), peer_agrees=False, launches=False),
            Sample("no_cells", partial(convolution, (1, 2, 0, 3), 2, (2, 2), padding=(1, 0)), peer_agrees=False),
        ),
        (
            BadCall("input", torch.ones(2, 2, 3)),
            BadCall("input", torch.ones(2, 2, 2, 3, dtype=torch.int32), TypeError),
            BadCall("input", torch.ones(2, 2, 2, 1)),
            BadCall("input", torch.ones(()).expand(2, 2, 2, 2**30)),
            BadCall("offset", torch.ones(1, 4, 2, 2)),
            BadCall("offset", torch.ones(2, 4, 2, 3)),
            BadCall("offset", torch.ones(2, 0, 2, 2)),
            BadCall("offset", torch.ones(2, 6, 2, 2)),
            BadCall("offset", torch.ones(2, 12, 2, 2)),
            BadCall("weight", torch.ones(3, 3, 1, 2)),
            BadCall("weight", torch.ones(3, 0, 1, 2)),
            BadCall("weight", torch.ones(3, 1, 1, 2)),
            BadCall("weight", torch.ones(3, 2, 0, 2)),
            BadCall("bias", torch.ones(1)),
            BadCall("mask", torch.ones(2, 1, 2, 2)),
            BadCall("stride", 0),
            BadCall("stride", 2**30),
            BadCall("stride", 1.0, TypeError),
            BadCall("padding", (0, -1)),
            BadCall("padding", "same", TypeError),
            BadCall("dilation", (1, 1, 1)),
            BadCall("dilation", 3),
        ),
        peer="torchvision.ops:deform_conv2d",
        differentiable=("input", "offset", "weight", "bias", "mask"),
    ),
    Entry(
        mmcv.deform_conv2d,
        (Sample("groups", partial(_grouped, "input", "offset", "weight")),),
        (*_BAD_GROUPS, BadCall("bias", True, NotImplementedError), BadCall("im2col_step", 0)),
        differentiable=("input", "offset", "weight"),
    ),
    Entry(
        mmcv.modulated_deform_conv2d,
        (Sample("groups", partial(_grouped, "input", "offset", "mask", "weight", "bias")),),
        (*_BAD_GROUPS, BadCall("mask", None, TypeError)),
        differentiable=("input", "offset", "mask", "weight", "bias"),
    ),
)
