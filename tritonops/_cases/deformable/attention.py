"""Cases for multi-scale deformable attention."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator, spoiled
from tritonops.ops.attention import ms_deform_attn, ms_deform_attn_from_offsets

Shapes = Sequence[tuple[int, int]]


def attention(
    shapes: Shapes = ((2, 3), (1, 2)),
    *,
    images: int = 1,
    queries: int = 3,
    heads: int = 2,
    points: int = 2,
    channels: int = 3,
) -> dict[str, Any]:
    """Seeded arguments, in the signature's order.

    Locations are odd 128ths, some off the map: exact in every type, and clear of the kinks of a side below 64.
    """
    rng = generator()
    spatial_shapes = torch.tensor(shapes, dtype=torch.int64).view(len(shapes), 2)
    cells, samples = spatial_shapes.prod(1), (images, queries, heads, len(shapes), points)
    return {
        "value": torch.randn(images, int(cells.sum()), heads, channels, generator=rng),
        "spatial_shapes": spatial_shapes,
        "level_start_index": cells.cumsum(0) - cells,
        "sampling_locations": (torch.randint(-12, 76, (*samples, 2), generator=rng) + 0.5) / 64,
        "attention_weights": torch.rand(samples, generator=rng),
    }


def with_grid_sample(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    """The operator in torch's own calls, for levels that lie end to end: the peer of the tests and benchmarks."""
    images, _, heads, _ = value.shape
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([height * width for height, width in shapes], 2)
    grids, weights = (2 * locations - 1).transpose(1, 2).flatten(0, 1), weights.transpose(1, 2).flatten(0, 1)
    terms = []
    for level, shape in enumerate(shapes):
        read = torch.nn.functional.grid_sample(maps[level].unflatten(2, shape), grids[:, :, level], align_corners=False)
        terms.append((read * weights[:, None, :, level]).sum(3))
    return sum(terms[1:], terms[0]).unflatten(0, (images, heads)).permute(0, 3, 1, 2).flatten(2)


def offset_attention(shapes: Shapes = ((2, 4), (1, 2)), numbers: int = 2, **sizes: int) -> dict[str, Any]:
    """Likewise for `ms_deform_attn_from_offsets`, with references of that many `numbers`.

    References are 16ths and offsets odd 32nds. Boxes' sides are 3/4 or 5/4, so few samples can land on a kink.
    """
    arguments, rng = attention(shapes, **sizes), generator(1)
    locations, weights = arguments.pop("sampling_locations"), arguments.pop("attention_weights")
    lists = *weights.shape[:2], len(shapes), 2
    centres, sides = torch.randint(17, lists, generator=rng) / 16, torch.randint(2, lists, generator=rng) / 2 + 0.75
    return arguments | {
        "reference_points": torch.cat([centres, sides], 3)[..., :numbers].contiguous(),
        "offsets": (torch.randint(-24, 24, locations.shape, generator=rng) + 0.5) / 16,
        "logits": torch.randn(weights.shape, generator=rng),
    }


def locations_and_weights(shapes: Tensor, references: Tensor, offsets: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The steps in torch that `ms_deform_attn_from_offsets` saves."""
    references = references[:, :, None, :, None]
    unit = (
        1 / shapes.flip(1)[:, None].to(offsets)
        if references.shape[5] == 2
        else references[..., 2:] / (2 * logits.shape[4])
    )
    return references[..., :2] + offsets * unit, logits.flatten(3).softmax(3).view_as(logits)


def _spoiled_offsets(numbers: int) -> dict[str, Any]:
    arguments = offset_attention(numbers=numbers, queries=16, heads=1)
    names = "reference_points", "offsets", "logits"
    return arguments | {name: spoiled(arguments[name], 0.04, seed) for seed, name in enumerate(names)}


def _shared_references() -> dict[str, Any]:
    arguments = offset_attention(numbers=4, heads=1)
    return arguments | {"reference_points": arguments["reference_points"][:, :, :1].clone(), "level_start_index": None}


def _with_locations(change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    arguments = attention([(2, 4)], queries=12, heads=1, points=3)
    return arguments | {"sampling_locations": change(arguments["sampling_locations"])}


def _overlapping_lists() -> dict[str, Any]:
    return attention(heads=1) | {"spatial_shapes": [(2, 3), (3, 2)], "level_start_index": [1, 0]}


def _points_per_level() -> dict[str, Any]:
    arguments = attention([(2, 3), (1, 2), (2, 1)], heads=1)
    flat = {name: arguments[name].flatten(3, 4) for name in ("sampling_locations", "attention_weights")}
    return arguments | flat | {"level_start_index": None, "points_per_level": [4, 0, 2]}


ENTRIES = (
    Entry(
        ms_deform_attn,
        (
            Sample("ordinary", partial(attention, heads=1, images=2)),
            Sample("several_heads", partial(attention, [(3, 2)], images=2, heads=2)),
            Sample("several_blocks", partial(attention, [(2, 3)], queries=9, heads=1, points=5, channels=33)),
            Sample("crowded", partial(attention, [(1, 1)], queries=40, heads=2, points=4)),
            Sample("centres_and_edges", partial(_with_locations, lambda places: (8 * places).round() / 8)),
            Sample("hostile", partial(_with_locations, spoiled)),
            Sample("overlapping_lists", _overlapping_lists),
            Sample("points_per_level", _points_per_level),
            Sample("empty_level", partial(attention, [(0, 3), (1, 1)], heads=1)),
            Sample("no_cells", partial(attention, [(2, 0)], heads=1)),
            Sample("no_levels", partial(attention, []), launches=False),
            *(
                Sample(f"no_{size}", partial(attention, [(2, 2)], **{size: 0}), launches=False)
                for size in ("images", "queries", "heads", "points", "channels")
            ),
        ),
        (
            BadCall("value", torch.ones(2, 8, 3)),
            BadCall("value", torch.ones(2, 8, 1, 3, dtype=torch.int32), TypeError),
            BadCall("value", torch.ones(2, 7, 1, 3)),
            BadCall("value", torch.ones(()).expand(2, 2**30 + 1, 1, 3)),
            BadCall("spatial_shapes", torch.ones(3, 2, dtype=torch.int64)),
            BadCall("spatial_shapes", torch.ones(2, 2), TypeError),
            BadCall("spatial_shapes", [(2, 2.5), (1, 2)], TypeError),
            BadCall("spatial_shapes", [(-2, -3), (1, 2)]),
            BadCall("spatial_shapes", [(2**24 + 1, 0), (1, 2)]),
            BadCall("spatial_shapes", torch.tensor([[2, 3], [2, 2]])),
            BadCall("level_start_index", [0]),
            BadCall("level_start_index", [-1, 6]),
            BadCall("level_start_index", torch.tensor([0, 7])),
            BadCall("level_start_index", "0", TypeError),
            BadCall("points_per_level", [2, -2]),
            BadCall("points_per_level", 4, TypeError),
            BadCall("sampling_locations", torch.ones(1, 3, 1, 2, 2, 2)),
            BadCall("sampling_locations", torch.ones(2, 3, 2, 2, 2, 2)),
            BadCall("sampling_locations", torch.ones(2, 3, 1, 2, 2, 3)),
            BadCall("attention_weights", torch.ones(2, 3, 1, 4)),
            BadCall("attention_weights", torch.ones(2, 3, 1, 2, 1)),
        ),
        differentiable=("value", "sampling_locations", "attention_weights"),
        float_atomics=True,
    ),
    Entry(
        ms_deform_attn_from_offsets,
        (
            Sample("ordinary", partial(offset_attention, heads=1, images=2)),
            Sample("boxes", partial(offset_attention, numbers=4, points=3), own_kernels=True),
            Sample("several_blocks", partial(offset_attention, queries=33, heads=1, points=9, channels=33)),
            Sample("shared_references", _shared_references),
            Sample("hostile_points", partial(_spoiled_offsets, 2)),
            Sample("hostile_boxes", partial(_spoiled_offsets, 4)),
            Sample("empty_level", partial(offset_attention, [(0, 3), (1, 1)], heads=1)),
            Sample("no_levels", partial(offset_attention, []), launches=False),
            *(
                Sample(f"no_{size}", partial(offset_attention, [(2, 2)], 2, **{size: 0}), launches=False)
                for size in ("images", "queries", "heads", "points", "channels")
            ),
        ),
        (
            BadCall("value", torch.ones(2, 10, 3)),
            BadCall("spatial_shapes", [(2, 4), (2, 2)]),
            BadCall("level_start_index", [0]),
            BadCall("reference_points", torch.ones(2, 3, 2, 3)),
            BadCall("reference_points", torch.ones(2, 3, 3, 2)),
            BadCall("reference_points", torch.ones(2, 4, 2, 2)),
            BadCall("reference_points", torch.ones(2, 3, 2, 2, dtype=torch.int64), TypeError),
            BadCall("offsets", torch.ones(2, 3, 1, 4, 2)),
            BadCall("offsets", torch.ones(2, 3, 2, 2, 2, 2)),
            BadCall("logits", torch.ones(2, 3, 1, 4)),
        ),
        differentiable=("value", "reference_points", "offsets", "logits"),
        float_atomics=True,
    ),
)
