"""`DCNv4.ext`. It packs a group's offsets or locations, and then its weights, into one tensor."""

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor, checked_int
from tritonops.compat.extensions import dcnv3
from tritonops.compat.mmcv._entries.common import check_upstream
from tritonops.ops import attention

__all__ = ["dcnv4_backward", "dcnv4_forward", "flash_deform_attn_backward", "flash_deform_attn_forward"]


def dcnv4_forward(
    value: Tensor, p_offset: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int, pad_w: int,
    dilation_h: int, dilation_w: int, group: int, group_channels: int, offset_scale: float, im2col_step: int,
    remove_center: int, d_stride: int, block_thread: int, softmax: bool,
) -> Tensor:  # fmt: skip
    window = kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    offset, mask = (part.flatten(3) for part in _unpacked(p_offset, group, dcnv3.taps_of(window, remove_center)))
    options = window, group, group_channels, offset_scale, remove_center, softmax
    return dcnv3.sampled(dcnv3.checked(value, offset, mask, *options))


def dcnv4_backward(
    value: Tensor, p_offset: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int, pad_w: int,
    dilation_h: int, dilation_w: int, group: int, group_channels: int, offset_scale: float, im2col_step: int,
    grad_output: Tensor, remove_center: int, d_stride: int, block_thread: int, softmax: bool,
) -> list[Tensor]:  # fmt: skip
    window = kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    taps = dcnv3.taps_of(window, remove_center)
    offset, mask = (part.flatten(3) for part in _unpacked(p_offset, group, taps))
    options = window, group, group_channels, offset_scale, remove_center, softmax
    of_value, *of_parts = dcnv3.gradients(grad_output, dcnv3.checked(value, offset, mask, *options))
    of_packed = torch.cat([part.unflatten(3, (group, -1)) for part in of_parts], 4).flatten(3)
    spare = p_offset.shape[3] - of_packed.shape[3]
    return [of_value, torch.nn.functional.pad(of_packed, (0, spare)) if spare else of_packed]


def _unpacked(p_offset: Tensor, group: int, taps: int) -> tuple[Tensor, ...]:
    """Views by group. The layer pads the channels to a multiple of 8."""
    check_tensor("p_offset", p_offset, "B", "H", "W", "channels")
    used = checked_int("group", group, 1) * 3 * taps
    if p_offset.shape[3] < used:
        raise ValueError(f"p_offset must have at least group * 3 * taps = {used} channels, got {p_offset.shape[3]}")
    return p_offset[..., :used].unflatten(3, (group, 3 * taps)).split([2 * taps, taps], 4)


def flash_deform_attn_forward(
    value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor, sampling_loc_attn: Tensor, im2col_step: int,
    K: int, d_stride: int, block_thread: int,
) -> Tensor:  # fmt: skip
    return attention.attend_from_offsets(
        value, spatial_shapes, level_start_index, *_samples(sampling_loc_attn, len(spatial_shapes), K), True
    )


def flash_deform_attn_backward(
    value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor, sampling_loc_attn: Tensor, grad_output: Tensor,
    im2col_step: int, K: int, d_stride: int, block_thread: int,
) -> list[Tensor]:  # fmt: skip
    arguments = attention.checked_offsets(
        value, spatial_shapes, level_start_index, *_samples(sampling_loc_attn, len(spatial_shapes), K)
    )
    check_upstream("grad_output", grad_output, value, *sampling_loc_attn.shape[:2], value.shape[2] * value.shape[3])
    wanted = [True, False, True, True]
    of_value, _, *of_parts = attention.ms_deform_attn_from_offsets_backward(grad_output, *arguments, True, wanted)
    return [of_value, torch.cat([part.flatten(3) for part in of_parts], 3)]


def _samples(packed: Tensor, levels: int, points: int) -> tuple[Tensor, Tensor, Tensor]:
    """It takes the softmax itself. From a box of sides `2 * points` at the origin, an offset is a location."""
    samples = levels, checked_int("K", points, 1)
    count = samples[0] * samples[1]
    check_tensor("sampling_loc_attn", packed, "B", "queries", "heads", 3 * count)
    locations, logits = (
        packed[..., : 2 * count].unflatten(3, (*samples, 2)),
        packed[..., 2 * count :].unflatten(3, samples),
    )
    box = torch.zeros(4, dtype=torch.float32, device=packed.device)
    box[2:] = 2 * points
    return box.expand(*packed.shape[:2], 1, 4), locations, logits
