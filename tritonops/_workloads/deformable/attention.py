"""Deformable attention beside the `grid_sample` steps that models fall back on without a compiled extension."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import tritonops
from tritonops._cases.deformable.attention import Shapes, attention, locations_and_weights, with_grid_sample
from tritonops._cases.inputs import generator
from tritonops._workloads.workload import Race, Workload


def pyramid(height: int, width: int, levels: int) -> Shapes:
    """An image's maps, from stride 8 on."""
    return [(-(-height // stride), -(-width // stride)) for stride in (8, 16, 32, 64)[:levels]]


def _peer(shapes: Shapes, value: Tensor, _shapes: Tensor, _starts: Tensor, *samples: Tensor) -> Tensor:
    """It has the shapes on the host, as models do, so it makes no sync."""
    return with_grid_sample(value, shapes, *samples)


def _race(shapes: Shapes, centres: Tensor, spread: Tensor | float, dtype: torch.dtype = torch.float32) -> Race:
    """8 heads of 32 channels, with 4 points a level scattered around each of the `centres`, [B, queries, 2]."""
    arguments = attention(shapes, images=len(centres), queries=centres.shape[1], heads=8, points=4, channels=32)
    weights = arguments["attention_weights"]
    places = centres[:, :, None, None, None] + spread * torch.randn(*weights.shape, 2, generator=generator(1))
    # On this grid the peer's float32 positions are exact too, so both sides take the same slope.
    arguments["sampling_locations"] = (4096 * places).round() / 4096
    arguments["attention_weights"] = weights / weights.sum((3, 4), keepdim=True)
    args = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in arguments.values()]
    return Race(tritonops.ms_deform_attn, partial(_peer, shapes), args, judge_in_float64=dtype != torch.float32)


def _encoder(height: int, width: int) -> Race:
    shapes = pyramid(height, width, 4)
    axes = [[(torch.arange(side) + 0.5) / side for side in shape] for shape in shapes]
    centres = torch.cat([torch.cartesian_prod(y, x) for y, x in axes]).flip(1)
    two_cells = 2 / torch.tensor(shapes).flip(1)[:, None]
    return _race(shapes, centres[None], two_cells)


def _from_offsets(plain: Callable[[], Race], numbers: int) -> Race:
    """The same samples, from references of that many `numbers` in the middle of each query's."""
    value, shapes, starts, locations, weights = plain().args
    centres = (4096 * locations.mean((2, 4))).round() / 4096
    references = torch.cat([centres, torch.full_like(centres, 0.25)], 3)[..., :numbers].contiguous()
    shifts = locations - centres[:, :, None, :, None]
    offsets = shifts * (shapes.flip(1)[:, None] if numbers == 2 else 8 * weights.shape[4])
    host_shapes = shapes.tolist()

    def peer(value: Tensor, shapes: Tensor, _starts: Tensor, *others: Tensor) -> Tensor:
        return with_grid_sample(value, host_shapes, *locations_and_weights(shapes, *others))

    args = [value, shapes, starts, references, offsets, weights.log()]
    return Race(tritonops.ms_deform_attn_from_offsets, peer, args, judge_in_float64=True)


def _decoder(shapes: Shapes, spread: float, extent: float = 1, dtype: torch.dtype = torch.float32) -> Race:
    return _race(shapes, 0.5 + extent * (torch.rand(2, 300, 2, generator=generator()) - 0.5), spread, dtype)


_Attention = partial(Workload, "ms_deform_attn", peer="grid_sample", compiled=True, wrt=(0, 3, 4))
_FromOffsets = partial(Workload, "ms_deform_attn_from_offsets", peer="grid_sample", compiled=True, wrt=(0, 4, 5))
_rt_detr = partial(_decoder, pyramid(640, 640, 3))
WORKLOADS = (
    _Attention("Deformable DETR encoder", "every cell of 320 x 512, 4 levels", partial(_encoder, 320, 512)),
    _Attention(
        "Deformable DETR encoder", "every cell of 800 x 1344, 4 levels", partial(_encoder, 800, 1344), slow=True
    ),
    _Attention("Deformable DETR decoder", "2 x 300 queries, 4 levels", partial(_decoder, pyramid(800, 1344, 4), 0.03)),
    _Attention("RT-DETR R50", "2 x 300 queries, 3 levels", partial(_rt_detr, 0.05)),
    _Attention("RT-DETR R50", "2 x 300 queries, crowded on one object", partial(_rt_detr, 0.01, 0.05)),
    _Attention("RT-DETR R50", "2 x 300 queries, float16", partial(_rt_detr, 0.05, dtype=torch.float16)),
    _FromOffsets(
        "Deformable DETR encoder",
        "every cell of 320 x 512, 4 levels",
        partial(_from_offsets, partial(_encoder, 320, 512), 2),
    ),
    _FromOffsets("RT-DETR R50", "2 x 300 boxes, 3 levels", partial(_from_offsets, partial(_rt_detr, 0.05), 4)),
)
