"""Cases for `deform_sample`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.deformable.attention import with_grid_sample
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator, spoiled
from tritonops.ops.deform_conv import output_side
from tritonops.ops.deform_sample import deform_sample

Pair = Sequence[int]


def sampled_layer(
    shape: Sequence[int] = (1, 3, 4, 3), groups: int = 1, kernel_size: Pair = (3, 3),
    stride: Pair = (1, 1), padding: Pair = (1, 1), dilation: Pair = (1, 1), **options: Any,
) -> dict[str, Any]:  # fmt: skip
    """Seeded arguments, in the signature's order. Offsets are odd 32nds: exact in any type, and clear of kinks."""
    rng = generator()
    sides = map(output_side, shape[1:3], kernel_size, stride, padding, dilation)
    points = kernel_size[0] * kernel_size[1] - options.get("remove_center", False)
    weight = torch.randn(shape[0], *sides, groups * points, generator=rng)
    return {
        "input": torch.randn(*shape, generator=rng),
        "offset": (torch.randint(-24, 24, (*weight.shape[:3], 2 * groups * points), generator=rng) + 0.5) / 16,
        "weight": weight,
        "kernel_size": kernel_size,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
    } | options


def taps_with_grid_sample(
    input: Tensor, offset: Tensor, weight: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, dilation: Pair,
    *, offset_scale: float = 1.0, softmax: bool = False, remove_center: bool = False,
) -> Tensor:  # fmt: skip
    """The operator in torch's own calls: the peer of the tests and benchmarks."""
    taps = [(row, column) for column in range(kernel_size[1]) for row in range(kernel_size[0])]
    if remove_center:
        taps.remove((kernel_size[0] // 2, kernel_size[1] // 2))
    offset, weight = offset.unflatten(3, (-1, 1, len(taps), 2)), weight.unflatten(3, (-1, 1, len(taps)))
    places = []
    for axis, shifts in zip((1, 0), offset.unbind(-1), strict=True):
        middle = dilation[axis] * (kernel_size[axis] - 1) // 2
        centres = torch.arange(weight.shape[1 + axis]).to(offset) * stride[axis] - padding[axis] + middle + 0.5
        distances = offset.new_tensor([tap[axis] * dilation[axis] - middle for tap in taps]) + shifts
        places.append((centres.view(-1, *[1] * (4 - axis)) + distances * offset_scale) / input.shape[1 + axis])
    value, weight = input.flatten(1, 2).unflatten(2, (weight.shape[3], -1)), weight.softmax(5) if softmax else weight
    samples = torch.stack(places, -1).flatten(1, 2), weight.flatten(1, 2)
    return with_grid_sample(value, [(input.shape[1], input.shape[2])], *samples).unflatten(1, weight.shape[1:3])


def _with_offsets(change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    arguments = sampled_layer()
    return arguments | {"offset": change(arguments["offset"])}


ENTRIES = (
    Entry(
        deform_sample,
        (
            Sample("ordinary", partial(sampled_layer, (2, 2, 3, 3), 1, (1, 3), padding=(0, 1), softmax=True)),
            Sample("groups", partial(sampled_layer, (1, 3, 4, 6), 2, offset_scale=0.75)),
            Sample("no_centre", partial(sampled_layer, remove_center=True, offset_scale=2.0, softmax=True)),
            Sample("uneven_window", partial(sampled_layer, (1, 6, 9, 3), 1, (2, 3), (2, 3), (0, 2), (3, 2))),
            Sample("several_blocks", partial(sampled_layer, (1, 5, 7, 33))),
            Sample("unmoved", partial(_with_offsets, torch.zeros_like)),
            Sample("hostile", partial(_with_offsets, partial(spoiled, share=0.02))),
            Sample("only_padding", partial(sampled_layer, (1, 0, 2, 3), padding=(2, 1))),
            Sample("no_images", partial(sampled_layer, (0, 3, 4, 3)), launches=False),
            Sample("no_channels", partial(sampled_layer, (1, 3, 4, 0)), launches=False),
        ),
        (
            BadCall("input", torch.ones(2, 6, 3)),
            BadCall("input", torch.ones(2, 2, 3, 3, dtype=torch.int32), TypeError),
            BadCall("input", torch.ones(2, 0, 3, 3)),
            BadCall("input", torch.ones(()).expand(2, 2**22 + 1, 3, 3)),
            BadCall("offset", torch.ones(2, 2, 3, 3)),
            BadCall("offset", torch.ones(2, 6, 2, 3)),
            BadCall("weight", torch.ones(2, 3, 2, 3)),
            BadCall("weight", torch.ones(2, 2, 3, 4)),
            BadCall("weight", torch.ones(2, 2, 3, 6)),
            BadCall("weight", torch.ones(2, 2, 3, 0)),
            BadCall("kernel_size", 0),
            BadCall("kernel_size", 3.0, TypeError),
            BadCall("stride", (1, 1, 1)),
            BadCall("padding", -1),
            BadCall("dilation", 0),
            BadCall("offset_scale", float("inf")),
            BadCall("offset_scale", "1", TypeError),
            BadCall("softmax", "yes", TypeError),
            BadCall("remove_center", None, TypeError),
        ),
        differentiable=("input", "offset", "weight"),
        float_atomics=True,
    ),
)
