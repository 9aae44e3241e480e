"""Multi-scale deformable attention, from locations and weights or from offsets and logits."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from tritonops.kernels.deformable._samples import Levels, Rows, Sizes
from tritonops.kernels.deformable._sampling import Sampling, sample_gradients, sum_samples
from tritonops.kernels.deformable.outputs import empty_attention_output, empty_gradients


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
        return tuple(gradient.zero_() for gradient in empty_gradients((value, locations, weights), wanted))
    sampling = _sampling(value, shapes, starts, None, locations, weights, strict)
    gradients = sample_gradients(_by_head(grad, sampling.channels), sampling, wanted[0], False, wanted[1], wanted[2])
    return gradients[0], gradients[2], gradients[3]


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
        return tuple(
            gradient.zero_() for gradient in empty_gradients((value, reference_points, offsets, logits), wanted)
        )
    sampling = _sampling(value, spatial_shapes, level_start_index, reference_points, offsets, logits, strict)
    return sample_gradients(_by_head(grad, sampling.channels), sampling, *wanted)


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
    return Sampling(
        Rows(value, *value.stride()), images, channels, Sizes(cells, queries, heads, levels, points),
        Levels(shapes.contiguous(), starts.contiguous(), int(strict)),
        places, weights, references is not None, references, 0.5 / points,
    )  # fmt: skip


def _by_head(grad: Tensor, channels: int) -> Rows:
    image_stride, query_stride, channel_stride = grad.stride()
    return Rows(grad, image_stride, query_stride, channels * channel_stride, channel_stride)
