"""Single boxes: their area, formats, clipping and validity."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tritonops._core.checks import (
    check_choice,
    check_one_device,
    check_tensor,
    checked_float,
    checked_int,
    checked_items,
)
from tritonops._core.dtypes import WIDE_UNSIGNED, compute_dtype
from tritonops._core.wrapper import operator
from tritonops.ops import _onnx

UPRIGHT_FORMATS = ("xyxy", "xywh", "cxcywh")
ROTATED_FORMATS = ("xywhr", "cxcywhr", "xyxyxyxy")
COORDINATES = {"xyxy": 4, "xywh": 4, "cxcywh": 4, "xywhr": 5, "cxcywhr": 5, "xyxyxyxy": 8}


def box_area(boxes: Tensor, fmt: str = "xyxy") -> Tensor:
    """Width times height.

    Args:
        boxes: [..., 4], of any floating-point or integer type.
        fmt: `"xyxy"`, `"xywh"` or `"cxcywh"`.

    Returns:
        [...], float64 if `boxes` is and float32 otherwise.
    """
    check_tensor("boxes", boxes, ..., 4)
    check_choice("fmt", fmt, UPRIGHT_FORMATS)
    width, height = _sides(_widened(boxes), fmt).unbind(-1)
    return (width * height).contiguous()


def box_convert(boxes: Tensor, in_fmt: str, out_fmt: str) -> Tensor:
    """Converts between the upright formats, or between the rotated ones.

    Upright boxes are `"xyxy"` (two corners), `"xywh"` (top left corner and size) or `"cxcywh"` (centre and size).
    `"xywhr"` and `"cxcywhr"` add an angle in degrees, counter-clockwise in the image. `"xyxyxyxy"` lists the corners
    that were top left, top right, bottom right and bottom left before the box was turned.

    Args:
        boxes: [..., K], where K is 4, 5 or 8 as `in_fmt` demands.
        in_fmt: The format of `boxes`.
        out_fmt: The format wanted.

    Returns:
        A new tensor, float64 if `boxes` is and float32 otherwise.
    """
    check_choice("in_fmt", in_fmt, UPRIGHT_FORMATS + ROTATED_FORMATS)
    check_choice("out_fmt", out_fmt, UPRIGHT_FORMATS if in_fmt in UPRIGHT_FORMATS else ROTATED_FORMATS)
    check_tensor("boxes", boxes, ..., COORDINATES[in_fmt])
    if in_fmt == out_fmt:
        return _widened(boxes).clone(memory_format=torch.contiguous_format)
    convert = _convert_upright if in_fmt in UPRIGHT_FORMATS else _convert_rotated
    return convert(_widened(boxes), in_fmt, out_fmt).contiguous()


def _convert_upright(boxes: Tensor, in_fmt: str, out_fmt: str) -> Tensor:
    point, size = boxes[..., :2], _sides(boxes, in_fmt)
    if in_fmt == "xyxy":
        low, high = point, boxes[..., 2:]
    elif in_fmt == "xywh":
        low, high = point, point + size
    else:
        low, high = point - size / 2, point + size / 2
    if out_fmt == "xyxy":
        return torch.cat([low, high], -1)
    return torch.cat([low if out_fmt == "xywh" else (low + high) / 2, size], -1)


def _convert_rotated(boxes: Tensor, in_fmt: str, out_fmt: str) -> Tensor:
    point = boxes[..., :2]
    if in_fmt == "xyxyxyxy":
        top_edge, right_edge = boxes[..., 2:4] - point, boxes[..., 4:6] - boxes[..., 2:4]
        width, height = (torch.linalg.vector_norm(edge, dim=-1) for edge in (top_edge, right_edge))
        degrees = torch.atan2(boxes[..., 1] - boxes[..., 3], top_edge[..., 0]).rad2deg()
    else:
        width, height, degrees = boxes[..., 2:].unbind(-1)
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    across, down = torch.stack([width * cos, -width * sin], -1), torch.stack([height * sin, height * cos], -1)
    corner = point - (across + down) / 2 if in_fmt == "cxcywhr" else point
    if out_fmt == "xyxyxyxy":
        return torch.cat([corner, corner + across, corner + across + down, corner + down], -1)
    point = corner + (across + down) / 2 if out_fmt == "cxcywhr" else corner
    return torch.cat([point, torch.stack([width, height, degrees], -1)], -1)


def clip_boxes_to_image(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Clamps x to [0, width] and y to [0, height].

    Args:
        boxes: [..., 4] as (x1, y1, x2, y2).
        size: The image's (height, width).

    Returns:
        [..., 4] of the same type, except that half types, which can't hold every image size, give float32.
    """
    check_tensor("boxes", boxes, ..., 4)
    if len(checked_items("size", size)) != 2:
        raise ValueError(f"size must be a pair (height, width), got {len(size)} values")
    height, width = (checked_int("size", side, 0, 2**63 - 1) for side in size)
    if boxes.dtype in WIDE_UNSIGNED:  # torch can't clamp these
        signed = boxes.long()  # in which the upper half of uint64 is negative
        return clip_boxes_to_image(signed.where(signed >= 0, 2**63 - 1), size).to(boxes.dtype)
    if boxes.is_floating_point():
        boxes = _widened(boxes)
    else:
        height, width = (min(side, torch.iinfo(boxes.dtype).max) for side in (height, width))
    corners = torch.stack([boxes[..., 0::2].clamp(0, width), boxes[..., 1::2].clamp(0, height)], -1)
    return corners.flatten(-2).contiguous()


def remove_small_boxes(boxes: Tensor, min_size: float) -> Tensor:
    """Finds the boxes whose sides both reach `min_size`. It makes one host sync.

    Args:
        boxes: [N, 4] as (x1, y1, x2, y2).
        min_size: The shortest side to keep.

    Returns:
        [K] int64 indices, ascending.
    """
    check_tensor("boxes", boxes, "N", 4)
    wide, tall = (_sides(_widened(boxes), "xyxy") >= checked_float("min_size", min_size)).unbind(1)
    return (wide & tall).nonzero()[:, 0]


def _widened(boxes: Tensor) -> Tensor:
    return boxes.to(compute_dtype(boxes))


def _sides(boxes: Tensor, fmt: str) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2] if fmt == "xyxy" else boxes[..., 2:]


def degenerate_boxes(boxes: Tensor) -> Tensor:
    """Flags the boxes that are empty, inverted or not finite.

    Such a box has a non-finite coordinate, or a width or height that isn't positive.

    Args:
        boxes: [N, 4] as (x1, y1, x2, y2), of any floating-point or integer type.

    Returns:
        [N] bool.
    """
    check_tensor("boxes", boxes, "N", 4)
    return _degenerate_boxes(boxes)


@operator("boxes.boxes", "N 4", onnx=_onnx.degenerate_boxes)
def _degenerate_boxes(boxes: Tensor) -> Tensor:
    return boxes.new_empty(boxes.shape[0], dtype=torch.bool)


def check_boxes(targets: Sequence[Tensor | Mapping[str, Any]]) -> None:
    """Raises if a batch holds a degenerate box. It costs one kernel launch and one host sync.

    Whatever the device flags is checked again on the host, so that a faulty device isn't taken for faulty data.

    A degenerate box that a faulty device fails to flag goes unnoticed. Call this outside
    `torch.compile(fullgraph=True)` and CUDA graphs, where `degenerate_boxes` works.

    Args:
        targets: For each image, [N, 4] boxes as (x1, y1, x2, y2), or a dict that has them under `"boxes"`.

    Raises:
        ValueError: A box is degenerate. The message gives the target's index, the box's index and its values.
        RuntimeError: The device flagged only boxes that are sound: it computes wrongly.
    """
    if not isinstance(targets, Sequence) or isinstance(targets, str):
        raise TypeError(f"targets must be a list of tensors or of dicts, got {type(targets).__name__}")
    names = [f"targets[{index}]" for index in range(len(targets))]
    images = [_boxes_of(name, target) for name, target in zip(names, targets, strict=True)]
    check_one_device(names, images)
    if not images:
        return
    # The flags are reduced on the host, because a device's own `any` may be the very thing that is faulty.
    flagged = _degenerate_boxes(_joined(images)).numpy(force=True).nonzero()[0]
    if len(flagged):
        _blame(images, flagged.tolist())


def _boxes_of(name: str, target: Any) -> Tensor:
    if type(target) is not Tensor and isinstance(target, Mapping):  # the first test is much the quicker
        if "boxes" not in target:
            raise ValueError(f"{name} must have the key 'boxes', got {list(target)}")
        name, target = f"{name}['boxes']", target["boxes"]
    check_tensor(name, target, "N", 4)
    return target


def _joined(images: list[Tensor]) -> Tensor:
    dtypes = {boxes.dtype for boxes in images}
    if len(dtypes) > 1:  # torch's own promotion would round integers to a half type
        exact = torch.float64 if dtypes & {torch.float64, torch.int32, torch.int64, *WIDE_UNSIGNED} else torch.float32
        images = [boxes.to(exact) for boxes in images]
    return torch.cat(images) if len(images) > 1 else images[0]


def _blame(images: list[Tensor], flagged: list[int]) -> NoReturn:
    """Judges the flagged boxes in plain Python, from the caller's own tensors."""
    every_box = [(target, *row) for target, boxes in enumerate(images) for row in enumerate(boxes.tolist())]
    for target, index, box in (every_box[position] for position in flagged):
        if not (all(map(math.isfinite, box)) and box[0] < box[2] and box[1] < box[3]):
            raise ValueError(
                f"targets[{target}] has a degenerate box at index {index}: {box}. "
                "Boxes are (x1, y1, x2, y2), and must be finite with positive width and height"
            )
    target, index, box = every_box[flagged[0]]
    raise RuntimeError(
        f"device {images[0].device} is computing wrongly: it flagged the box at index {index} of targets[{target}] "
        f"as degenerate, but on the host {box} is sound. Suspect the driver, the torch or Triton build, or the "
        "hardware, not the data"
    )
