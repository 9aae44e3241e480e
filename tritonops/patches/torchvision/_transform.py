"""Replacements for the parts of `GeneralizedRCNNTransform` that wait for the device to send it their constants."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops.patches._upload import are_numbers, upload

Size = Sequence[int]


def has_plain_statistics(self: Any, image: Tensor) -> bool:
    mean, std = self.image_mean, self.image_std
    return image.is_floating_point() and are_numbers(mean) and are_numbers(std) and len(mean) == len(std)


def normalize(self: Any, image: Tensor) -> Tensor:
    mean, std = upload([self.image_mean, self.image_std], image.dtype, image.device)[..., None, None]
    return (image - mean) / std


def are_float_boxes(boxes: Tensor, original_size: Size, new_size: Size) -> bool:
    return boxes.shape[1:] == (4,) and _can_scale(boxes, original_size, new_size)


def resize_boxes(boxes: Tensor, original_size: Size, new_size: Size) -> Tensor:
    return _scaled(boxes, _ratios(original_size, new_size) * 2)


def are_float_keypoints(keypoints: Tensor, original_size: Size, new_size: Size) -> bool:
    return keypoints.shape[-1:] == (3,) and _can_scale(keypoints, original_size, new_size)


def resize_keypoints(keypoints: Tensor, original_size: Size, new_size: Size) -> Tensor:
    return _scaled(keypoints, [*_ratios(original_size, new_size), 1.0])


def _can_scale(points: Tensor, old: Size, new: Size) -> bool:
    return points.is_floating_point() and all(are_numbers(size) and len(size) == 2 for size in (old, new)) and all(old)


def _ratios(old: Size, new: Size) -> list[float]:
    """For x and y, of sizes that are (height, width)."""
    return [new[1] / old[1], new[0] / old[0]]


def _scaled(points: Tensor, factors: list[float]) -> Tensor:
    # torchvision's ratios are float32 whatever the points' type.
    return (points * upload(factors, torch.float32, points.device)).to(points.dtype)
