"""Deformable convolution, which ONNX has from opset 19 on, and deformable attention."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tritonops._core.dtypes import compute_dtype


def deform_conv2d(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
) -> Tensor:  # fmt: skip
    tensors = (input, weight, offset, bias, mask)
    dtype = compute_dtype(*(tensor for tensor in tensors if tensor is not None))
    out_channels, group_channels, rows, columns = map(int, weight.shape)
    return torch.onnx.ops.symbolic(
        "DeformConv",
        [None if tensor is None else tensor.to(dtype) for tensor in tensors],
        {
            "strides": list(stride),
            "pads": [*padding, *padding],
            "dilations": list(dilation),
            "group": int(input.shape[1]) // group_channels,
            "offset_group": int(offset.shape[1]) // (2 * rows * columns),
        },
        dtype=dtype,
        shape=(input.shape[0], out_channels, *offset.shape[2:]),
        version=19,
    ).to(input.dtype)


def ms_deform_attn(
    value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor,
    sampling_locations: Tensor, attention_weights: Tensor,
) -> Tensor:  # fmt: skip
    """By gathering cells. `GridSample` would need each level's size when the graph is made."""
    dtype = compute_dtype(value, sampling_locations, attention_weights)
    images, cells, heads, channels = value.shape
    table = torch.cat([value.to(dtype).reshape(-1, channels), value.new_zeros(1, channels, dtype=dtype)])
    height, width = spatial_shapes.long()[:, :1], spatial_shapes.long()[:, 1:]
    starts = level_start_index.long()[:, None]
    first_cell = torch.arange(images, device=value.device).view(-1, 1, 1, 1, 1) * cells + starts
    head = torch.arange(heads, device=value.device).view(-1, 1, 1)

    x, y = sampling_locations.to(dtype).unbind(-1)
    fits = (height >= 0) & (width >= 0) & (starts >= 0) & (starts + height * width <= cells)
    weights = attention_weights.to(dtype).where(fits & (x.abs() < math.inf) & (y.abs() < math.inf), math.nan)
    total = table.new_zeros(())
    for row, row_share, has_row in _neighbours(y, height):
        for column, column_share, has_column in _neighbours(x, width):
            place = ((first_cell + row * width + column) * heads + head).where(fits & has_row & has_column, -1)
            total = total + (table[place] * (weights * row_share * column_share)[..., None]).sum((3, 4))
    return total.flatten(2).to(value.dtype)


def strict_deform_conv2d(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
) -> Tensor:  # fmt: skip
    return deform_conv2d(input, _finite_or_far(offset), weight, bias, mask, stride, padding, dilation)


def strict_ms_deform_attn(
    value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor,
    sampling_locations: Tensor, attention_weights: Tensor,
) -> Tensor:  # fmt: skip
    locations = _finite_or_far(sampling_locations)
    return ms_deform_attn(value, spatial_shapes, level_start_index, locations, attention_weights)


def ms_deform_attn_from_offsets(
    value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor,
    reference_points: Tensor, offsets: Tensor, logits: Tensor, strict: bool,
) -> Tensor:  # fmt: skip
    dtype = compute_dtype(value, reference_points, offsets, logits)
    references = reference_points.to(dtype)[:, :, None, :, None]
    if references.shape[-1] == 2:
        shifts = offsets.to(dtype) / spatial_shapes.flip(1).clamp(min=1).to(dtype)[:, None]
    else:
        shifts = offsets.to(dtype) * references[..., 2:] / (2 * offsets.shape[4])
    weights = logits.to(dtype).flatten(3).softmax(3).view_as(logits)
    attend = strict_ms_deform_attn if strict else ms_deform_attn
    return attend(value, spatial_shapes, level_start_index, references[..., :2] + shifts, weights)


def deform_sample(
    input: Tensor, offset: Tensor, weight: Tensor,
    kernel_size: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
    offset_scale: float, softmax: bool, remove_center: bool,
) -> Tensor:  # fmt: skip
    """As attention on one level."""
    dtype, device = compute_dtype(input, offset, weight), input.device
    taps = [(y, x) for x in range(kernel_size[1]) for y in range(kernel_size[0])]
    if remove_center:
        del taps[len(taps) // 2]
    groups = int(weight.shape[3]) // len(taps)
    offset, weight = offset.to(dtype).unflatten(3, (groups, 1, -1, 2)), weight.to(dtype).unflatten(3, (groups, 1, -1))
    places = []
    for axis, shift in zip((1, 0), offset.unbind(-1), strict=True):
        reach = dilation[axis] * (kernel_size[axis] - 1) // 2
        centre = torch.arange(weight.shape[1 + axis], device=device) * stride[axis] + (reach - padding[axis])
        shift = (shift + shift.new_tensor([tap[axis] * dilation[axis] - reach for tap in taps])) * offset_scale
        places.append((centre.to(dtype).view(-1, *[1] * (4 - axis)) + 0.5 + shift) / input.shape[1 + axis])
    shapes = torch.stack([torch.full((1,), side, device=device) for side in input.shape[1:3]], 1)
    samples = torch.stack(places, -1).flatten(1, 2), (weight.softmax(5) if softmax else weight).flatten(1, 2)
    out = ms_deform_attn(input.flatten(1, 2).unflatten(2, (groups, -1)), shapes, shapes.new_zeros(1), *samples)
    return out.unflatten(1, weight.shape[1:3])


def _finite_or_far(places: Tensor) -> Tensor:
    return places.to(compute_dtype(places)).where(places.abs() < math.inf, -(2.0**30))


def _neighbours(location: Tensor, size: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The two cells around each location along an axis, with their shares and whether they are on the map."""
    position = location * size.to(location.dtype) - 0.5
    position = position.where((position > -2) & (position < size.to(location.dtype)), -2)
    below = position.floor()
    pairs = (below.long(), 1 - (position - below)), (below.long() + 1, position - below)
    return [(cell, share, (cell >= 0) & (cell < size)) for cell, share in pairs]
