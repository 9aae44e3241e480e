"""Multi-scale deformable attention, the core of Deformable DETR and its successors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._core import routing
from tritonops._core.checks import check_tensor, checked_host_values, checked_int, checked_items
from tritonops._core.dtypes import EXACT_CELLS, FLOATS, INTEGERS
from tritonops._core.sizes import differ, unusual
from tritonops._core.wrapper import operator
from tritonops.kernels.deformable.outputs import empty_attention_output, empty_gradients
from tritonops.ops import _onnx
from tritonops.ops._gradients import differentiate_wanted

MAX_COUNT = 2**30  # of an image's cells, and of its samples for one head, which the kernels count in 32 bits


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    level_start_index: Tensor | Sequence[int] | None,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *,
    points_per_level: Sequence[int] | None = None,
) -> Tensor:
    """Multi-scale deformable attention, as in Deformable DETR.

    For each query and head, it is the weighted sum of a few points that are read bilinearly from each level's map.

    A map is zero beyond its edges. A location that isn't finite gives NaN for its query and head. A level that doesn't
    lie within `value` is refused if it is described on the host, and otherwise gives NaN, since raising would sync.
    The same goes for a level with a negative start or side, or with a side over 2**24.

    Levels may leave gaps or overlap, and one without cells reads 0. An image may have up to 2**30 cells, and 2**30
    samples for each head.

    Args:
        value: [B, cells, heads, channels], each level's map flattened by rows. The three float tensors may each have
            any floating-point type and layout.
        spatial_shapes: [levels, 2] integers, each level's (height, width). A tensor, an array or a list.
        level_start_index: [levels] integers, each level's first cell. Likewise, or None if they lie end to end.
        sampling_locations: [B, queries, heads, levels, points, 2] as (x, y), where a map spans 0 to 1.
        attention_weights: [B, queries, heads, levels, points].
        points_per_level: each level's number of points, if they may differ. The two tensors then have one axis of all
            points, level after level, in place of [levels, points].

    Returns:
        [B, queries, heads * channels], in the type of `value`, and differentiable in the three float tensors.
    """
    tensors = value, spatial_shapes, level_start_index, sampling_locations, attention_weights
    return _ms_deform_attn(*checked_attention(*tensors, points_per_level))


def ms_deform_attn_from_offsets(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    level_start_index: Tensor | Sequence[int] | None,
    reference_points: Tensor,
    offsets: Tensor,
    logits: Tensor,
) -> Tensor:
    """`ms_deform_attn` from the outputs of Deformable DETR's linear layers, without the passes in between.

    From a reference point, a location is `point + offset / (width, height)`. From a reference box it is
    `centre + offset / points * sides / 2`. The weights are the softmax of a head's logits over all levels and points.
    Neither is rounded to a half type, or stored. The rules and limits are those of `ms_deform_attn`.

    Args:
        value: [B, cells, heads, channels]. The four float tensors may each have any floating-point type and layout.
        spatial_shapes: [levels, 2] integers, each level's (height, width). A tensor, an array or a list.
        level_start_index: [levels] integers, each level's first cell. Likewise, or None if they lie end to end.
        reference_points: [B, queries, levels, 2] as (x, y), or [B, queries, levels, 4] as (cx, cy, w, h), where a map
            spans 0 to 1. With 1 in place of `levels`, all levels share them.
        offsets: [B, queries, heads, levels, points, 2] as (x, y).
        logits: [B, queries, heads, levels, points].

    Returns:
        [B, queries, heads * channels], in the type of `value`, and differentiable in the four float tensors.
    """
    return attend_from_offsets(value, spatial_shapes, level_start_index, reference_points, offsets, logits, False)


def attend_from_offsets(
    value: Tensor, spatial_shapes: Any, level_start_index: Any,
    reference_points: Tensor, offsets: Tensor, logits: Tensor, strict: bool,
) -> Tensor:  # fmt: skip
    """If `strict`, under the rule of `strict_ms_deform_attn`."""
    levels = spatial_shapes, level_start_index
    return _ms_deform_attn_from_offsets(*checked_offsets(value, *levels, reference_points, offsets, logits), strict)


def checked_offsets(
    value: Tensor,
    spatial_shapes: Any,
    level_start_index: Any,
    reference_points: Tensor,
    offsets: Tensor,
    logits: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The fused operators' tensors."""
    check_tensor("value", value, "B", "cells", "heads", "channels", dtypes=FLOATS)
    images, queries, levels = _checked_samples(value, "offsets", offsets, "logits", logits)
    check_tensor("reference_points", reference_points, images, queries, "levels", "2 or 4", dtypes=FLOATS)
    _, _, given_levels, numbers = reference_points.shape
    if numbers not in (2, 4) or (given_levels != levels and given_levels != 1):
        raise ValueError(
            f"reference_points must have shape [{images}, {queries}, {levels} or 1, 2 or 4], "
            f"got {list(reference_points.shape)}"
        )
    if given_levels != levels:
        reference_points = reference_points.expand(-1, -1, levels, -1)
    shapes, starts = _checked_levels(value, spatial_shapes, level_start_index, levels, None)
    return value, shapes, starts, reference_points, offsets, logits


def checked_attention(
    value: Tensor, spatial_shapes: Any, level_start_index: Any, sampling_locations: Tensor, attention_weights: Tensor,
    points_per_level: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The operators' arguments."""
    check_tensor("value", value, "B", "cells", "heads", "channels", dtypes=FLOATS)
    locations, weights, repeats = sampling_locations, attention_weights, None
    if points_per_level is not None:
        repeats, locations, weights = _in_equal_groups(points_per_level, locations, weights, *value.shape[::2])
    levels = _checked_samples(value, "sampling_locations", locations, "attention_weights", weights)[2]
    levels = levels if repeats is None else len(repeats)
    shapes, starts = _checked_levels(value, spatial_shapes, level_start_index, levels, repeats)
    return value, shapes, starts, locations, weights


def _checked_samples(
    value: Tensor, places_name: str, places: Tensor, weights_name: str, weights: Tensor
) -> tuple[int, int, int]:
    """The numbers of images, queries and levels."""
    images, cells, heads, _ = value.shape
    check_tensor(places_name, places, images, "queries", heads, "levels", "points", 2, dtypes=FLOATS)
    _, queries, _, levels, points, _ = places.shape
    check_tensor(weights_name, weights, images, queries, heads, levels, points, dtypes=FLOATS)
    check_counts("value", cells, places_name, queries * levels * points)
    return images, queries, levels


def check_counts(map_name: str, cells: int, places_name: str, samples: int) -> None:
    if unusual(cells > MAX_COUNT, "more than 2**30 cells an image"):
        raise ValueError(f"{map_name} must have at most {MAX_COUNT} cells an image, got {cells}")
    if unusual(samples > MAX_COUNT, "more than 2**30 samples a head"):
        raise ValueError(f"{places_name} must have at most {MAX_COUNT} samples for an image and head, got {samples}")


def _checked_levels(
    value: Tensor, spatial_shapes: Any, level_start_index: Any, levels: int, repeats: list[int] | None
) -> tuple[Tensor, Tensor]:
    """Their shapes and starts, on the device of `value`."""
    cells, device = value.shape[1], value.device
    shapes, host_shapes = _checked_integers("spatial_shapes", spatial_shapes, (levels, 2), device)
    if level_start_index is None:
        areas = shapes.prod(1)
        starts = areas.cumsum(0) - areas
        host_starts = starts.tolist() if host_shapes else []
    else:
        starts, host_starts = _checked_integers("level_start_index", level_start_index, (levels,), device)
    if host_shapes or host_starts:
        _check_levels(host_shapes or [(0, 0)] * len(host_starts), host_starts or [0] * len(host_shapes), cells)
    return _placed(shapes, repeats, device), _placed(starts, repeats, device)


def _in_equal_groups(
    points_per_level: Any, locations: Tensor, weights: Tensor, images: int, heads: int
) -> tuple[list[int], Tensor, Tensor]:
    """A level of 6 points is two levels of 3 on the same map. Returns how many each level makes, and views of those."""
    counts = [checked_int("points_per_level", count) for count in checked_items("points_per_level", points_per_level)]
    total = sum(counts)
    check_tensor("sampling_locations", locations, images, "queries", heads, "points", 2, dtypes=FLOATS)
    if differ(locations.shape[3], total):
        raise ValueError(
            f"points_per_level must add up to the {locations.shape[3]} of sampling_locations, got {counts}"
        )
    check_tensor("attention_weights", weights, *locations.shape[:4], dtypes=FLOATS)
    group = math.gcd(*counts) or 1
    groups = total // group, group
    return [count // group for count in counts], locations.unflatten(3, groups), weights.unflatten(3, groups)


def _placed(by_level: Tensor, repeats: list[int] | None, device: torch.device) -> Tensor:
    if repeats is not None and any(count != 1 for count in repeats):
        parts = [by_level[level : level + 1] for level, count in enumerate(repeats) for _ in range(count)]
        by_level = torch.cat(parts) if parts else by_level[:0]
    return by_level if by_level.device == device else checked_host_values("levels", by_level, by_level.dtype, device)


def _checked_integers(name: str, given: Any, shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, list[Any]]:
    """A tensor, and its values if reading them costs no sync."""
    inferred: Any = None  # so that floats are refused, not truncated
    tensor = given if isinstance(given, Tensor) else checked_host_values(name, given, inferred, torch.device("cpu"))
    check_tensor(name, tensor, *shape, dtypes=INTEGERS)
    readable = tensor.is_cpu and type(tensor) is Tensor and not torch.compiler.is_compiling()
    if readable and tensor.device == device and tensor is given:
        readable = not routing.uses_kernel(routing.choice.name, device)  # if it does, the CPU stands for a device
    return tensor, tensor.tolist() if readable else []


def _check_levels(shapes: Sequence[Sequence[int]], starts: Sequence[int], cells: int) -> None:
    for level, ((height, width), start) in enumerate(zip(shapes, starts, strict=True)):
        if not (0 <= height <= EXACT_CELLS and 0 <= width <= EXACT_CELLS):
            raise ValueError(f"spatial_shapes must be in [0, {EXACT_CELLS}], got {height} x {width} for level {level}")
        if not 0 <= start <= cells - height * width:
            raise ValueError(
                f"spatial_shapes and level_start_index must keep each level within the {cells} cells of value, "
                f"got {height} x {width} from cell {start} for level {level}"
            )


@operator("deformable.attention", "B _ H _, L 2, L, B Q H L P 2, B Q H L P", onnx=_onnx.ms_deform_attn)
def _ms_deform_attn(
    value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor,
    sampling_locations: Tensor, attention_weights: Tensor,
) -> Tensor:  # fmt: skip
    return empty_attention_output(value, attention_weights)


@operator("deformable.attention", "B Q _, B _ H _, L 2, L, B Q H L P 2, B Q H L P", kind="backward")
def _ms_deform_attn_backward(
    grad: Tensor, value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor,
    sampling_locations: Tensor, attention_weights: Tensor, wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return empty_gradients((value, sampling_locations, attention_weights), wanted)


@operator("deformable.attention", "B _ H _, L 2, L, B Q H L P 2, B Q H L P", onnx=_onnx.strict_ms_deform_attn)
def strict_ms_deform_attn(
    value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor,
    sampling_locations: Tensor, attention_weights: Tensor,
) -> Tensor:  # fmt: skip
    """MMCV's rule: a sample that isn't finite, or lies at exactly -1, reads 0 and has no slope."""
    return empty_attention_output(value, attention_weights)


@operator("deformable.attention", "B Q _, B _ H _, L 2, L, B Q H L P 2, B Q H L P", kind="backward")
def strict_ms_deform_attn_backward(
    grad: Tensor, value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor,
    sampling_locations: Tensor, attention_weights: Tensor, wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return empty_gradients((value, sampling_locations, attention_weights), wanted)


@operator(
    "deformable.attention",
    "B _ H _, L 2, L, B Q L _, B Q H L P 2, B Q H L P",
    onnx=_onnx.ms_deform_attn_from_offsets,
)
def _ms_deform_attn_from_offsets(
    value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor,
    reference_points: Tensor, offsets: Tensor, logits: Tensor, strict: bool,
) -> Tensor:  # fmt: skip
    return empty_attention_output(value, logits)


@operator("deformable.attention", "B Q _, B _ H _, L 2, L, B Q L _, B Q H L P 2, B Q H L P", kind="backward")
def ms_deform_attn_from_offsets_backward(
    grad: Tensor, value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor,
    reference_points: Tensor, offsets: Tensor, logits: Tensor, strict: bool, wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    return empty_gradients((value, reference_points, offsets, logits), wanted)


differentiate_wanted(_ms_deform_attn, _ms_deform_attn_backward, (0, 3, 4))
differentiate_wanted(strict_ms_deform_attn, strict_ms_deform_attn_backward, (0, 3, 4))
differentiate_wanted(_ms_deform_attn_from_offsets, ms_deform_attn_from_offsets_backward, (0, 3, 4, 5))
