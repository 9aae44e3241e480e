"""Multi-scale deformable attention, from locations and weights or from offsets and logits."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.deformable._sampling import Index, Sampling, gradients, weighted_sums


def ms_deform_attn(
    value: Array, spatial_shapes: Array, level_start_index: Array, sampling_locations: Array, attention_weights: Array,
    *, strict: bool = False,
) -> Array:  # fmt: skip
    levels = spatial_shapes, level_start_index
    return weighted_sums(_at_locations(value, *levels, sampling_locations, attention_weights, strict))


def ms_deform_attn_backward(
    grad: Array, value: Array, spatial_shapes: Array, level_start_index: Array,
    sampling_locations: Array, attention_weights: Array, wanted: Sequence[bool], *, strict: bool = False,
) -> tuple[Array, ...]:  # fmt: skip
    """The gradients of value, locations and weights. Those not `wanted` have no elements."""
    call = _at_locations(value, spatial_shapes, level_start_index, sampling_locations, attention_weights, strict)
    return gradients(grad, call, wanted[0], wanted[1], wanted[2])


strict_ms_deform_attn = partial(ms_deform_attn, strict=True)
strict_ms_deform_attn_backward = partial(ms_deform_attn_backward, strict=True)


def ms_deform_attn_from_offsets(
    value: Array, spatial_shapes: Array, level_start_index: Array,
    reference_points: Array, offsets: Array, logits: Array, strict: bool,
) -> Array:  # fmt: skip
    levels = spatial_shapes, level_start_index
    return weighted_sums(_at_offsets(value, *levels, reference_points, offsets, logits, strict))


def ms_deform_attn_from_offsets_backward(
    grad: Array, value: Array, spatial_shapes: Array, level_start_index: Array,
    reference_points: Array, offsets: Array, logits: Array, strict: bool, wanted: Sequence[bool],
) -> tuple[Array, ...]:  # fmt: skip
    """The gradients of value, references, offsets and logits. Those not `wanted` have no elements."""
    call = _at_offsets(value, spatial_shapes, level_start_index, reference_points, offsets, logits, strict)
    reference_grad = np.zeros(reference_points.shape if wanted[1] else 0, call.dtype)

    def take_pull(index: Index, pull: Array, valid: Array) -> None:
        by_centre = pull * _sides(spatial_shapes)
        parts = [by_centre]
        if reference_points.shape[3] == 4:
            parts.append(by_centre * offsets[index] * (0.5 / offsets.shape[4]))
        reference_grad[index] = np.where(valid, np.concatenate(parts, -1), 0).sum((1, 3))

    value_grad, *others = gradients(grad, call, wanted[0], wanted[2], wanted[3], take_pull if wanted[1] else None)
    return value_grad, reference_grad, *others


def _sides(shapes: Array) -> Array:
    """[levels, 1, 2], as (width, height)."""
    return shapes[:, None, ::-1].astype(np.float64)


def _at_locations(
    value: Array, shapes: Array, starts: Array, locations: Array, weights: Array, strict: bool
) -> Sampling:
    frame, dtype = (None, _sides(shapes)), compute_type(value, locations, weights)
    return Sampling(value, shapes, starts, locations, weights, lambda _: frame, dtype, strict=strict)


def _at_offsets(
    value: Array, shapes: Array, starts: Array, references: Array, offsets: Array, logits: Array, strict: bool
) -> Sampling:
    def frame(index: Index) -> tuple[Array, Array]:
        """An offset from a point is in cells. From a box, one of `points` reaches its edge."""
        reference, sides = references[index][:, None, :, None], _sides(shapes)
        unit = np.ones(2) if reference.shape[-1] == 2 else 0.5 / offsets.shape[4] * sides * reference[..., 2:]
        return reference[..., :2] * sides, unit

    dtype = compute_type(value, references, offsets, logits)
    return Sampling(value, shapes, starts, offsets, logits, frame, dtype, softmax=True, strict=strict)
