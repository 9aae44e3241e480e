"""Replacements for the methods of `BoxCoder`, which wait for the device to send it their constants."""

from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import _utils

from tritonops.patches._upload import are_numbers, upload


def has_plain_weights(self: Any, *_: Any, **__: Any) -> bool:
    return are_numbers(self.weights)


def encode(self: Any, reference_boxes: Tensor, proposals: Tensor) -> Tensor:
    weights = upload(self.weights, reference_boxes.dtype, reference_boxes.device)
    return _utils.encode_boxes(reference_boxes, proposals, weights)


def can_decode(self: Any, rel_codes: Tensor, boxes: Tensor) -> bool:
    codes_fit = rel_codes.is_floating_point() and rel_codes.dim() == 2 and rel_codes.shape[1] % 4 == 0
    return codes_fit and boxes.shape[1:] == (4,) and has_plain_weights(self) and len(self.weights) == 4


def decode(self: Any, rel_codes: Tensor, boxes: Tensor) -> Tensor:
    """[N, 4 * classes] from as many codes and [N, 4] boxes, x and y together."""
    weights = upload(self.weights, torch.promote_types(rel_codes.dtype, torch.float32), rel_codes.device)
    codes = (rel_codes.unflatten(1, (rel_codes.shape[1] // 4, 4)) / weights).to(rel_codes.dtype)
    low, high = boxes.to(rel_codes.dtype)[:, None].chunk(2, 2)
    size = high - low
    centre = codes[..., :2] * size + (low + 0.5 * size)
    reach = 0.5 * (codes[..., 2:].clamp(max=self.bbox_xform_clip).exp() * size)
    return torch.cat([centre - reach, centre + reach], 2).flatten(1)
