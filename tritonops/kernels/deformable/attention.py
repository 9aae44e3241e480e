"""Multi-scale deformable attention, from locations and weights or from offsets and logits."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from tritonops.kernels.deformable._samples import Levels
from tritonops.kernels.deformable._sampling import Sampling, sample_gradients, sum_samples
from tritonops.kernels.deformable.outputs import empty_attention_output, zero_gradients


def ms_deform_attn(
    value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor,
    sampling_locations: Tensor, attention_weights: Tensor, *, strict: bool = False,
) -> Tensor:  # fmt: skip
    return _attend(value, spatial_shapes, level_start_index, None, sampling_locations, attention_weights, strict)


def ms_deform_attn_backward(
    grad: Tensor, value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor,
    sampling_locations: Tensor, attention_weights: Tensor, wanted: Sequence[bool], *, strict: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    shapes, starts, locations, weights = spatial_shapes, level_start_index, sampling_locations, attention_weights
    if not (value.numel() and weights.numel()):
        return zero_gradients((value, locations, weights), wanted)
    sampling = _sampling(value, shapes, starts, None, locations, weights, strict)
    return sample_gradients(grad, sampling, *wanted)[:3]


strict_ms_deform_attn = partial(ms_deform_attn, strict=True)
strict_ms_deform_attn_backward = partial(ms_deform_attn_backward, strict=True)


def ms_deform_attn_from_offsets(
    value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor,
    reference_points: Tensor, offsets: Tensor, logits: Tensor, strict: bool,
) -> Tensor:  # fmt: skip
    return _attend(value, spatial_shapes, level_start_index, reference_points, offsets, logits, strict)


def ms_deform_attn_from_offsets_backward(
    grad: Tensor, value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor,
    reference_points: Tensor, offsets: Tensor, logits: Tensor, strict: bool, wanted: Sequence[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    if not (value.numel() and logits.numel()):
        return zero_gradients((value, reference_points, offsets, logits), wanted)
    sampling = _sampling(value, spatial_shapes, level_start_index, reference_points, offsets, logits, strict)
    value_grad, *others, reference_grad = sample_gradients(grad, sampling, wanted[0], wanted[2], wanted[3], wanted[1])
    if reference_grad is None:
        return value_grad, reference_points.new_empty(0), *others
    return value_grad, reference_grad.to(reference_points.dtype), *others


def _attend(
    value: Tensor, shapes: Tensor, starts: Tensor,
    references: Tensor | None, places: Tensor, weights: Tensor, strict: bool,
) -> Tensor:  # fmt: skip
    out = empty_attention_output(value, weights)
    if not (out.numel() and weights.numel()):
        return out.zero_()
    sum_samples(out, _sampling(value, shapes, starts, references, places, weights, strict))
    return out


def _sampling(
    value: Tensor, shapes: Tensor, starts: Tensor,
    references: Tensor | None, places: Tensor, weights: Tensor, strict: bool,
) -> Sampling:  # fmt: skip
    images, cells, heads, channels = value.shape
    _, queries, _, levels, points = weights.shape
    geometry = Levels(cells, queries, heads, levels, points, int(strict), shapes.contiguous(), starts.contiguous())
    return Sampling(
        geometry, images, channels, value, places, weights, references is not None, references, 0.5 / points
    )
