"""Mask2Former's instances from its logits, with three waits an image. The parameters keep Transformers' names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from tritonops._core.dtypes import compute_dtype
from tritonops._core.torch_private import hidden_from_dynamo
from tritonops.ops.packed_masks import PackedMasks, pack_masks, unpack_masks
from tritonops.patches._engine import Refusal
from tritonops.patches._upload import upload

GRID = 384, 384  # where masks are judged, whatever the image's size
SLACK = 0.01  # a mask's own score is at most 1, but for rounding


@hidden_from_dynamo  # its shapes depend on the scores
def post_process(
    self: Any, outputs: Any, threshold: float = 0.5, mask_threshold: float = 0.5,
    overlap_mask_area_threshold: float = 0.8, target_sizes: Sequence[Sequence[int]] | None = None,
    return_coco_annotation: bool | None = False, return_binary_maps: bool | None = False,
) -> list[dict[str, Any]]:  # fmt: skip
    """Transformers reads neither `mask_threshold` nor `overlap_mask_area_threshold`."""
    results = []
    for image, classes in enumerate(outputs.class_queries_logits.detach()):
        size = GRID if target_sizes is None else target_sizes[image]
        masks, segments = _instances(classes, outputs.masks_queries_logits[image].detach(), threshold, size)
        if return_binary_maps and segments:
            segmentation: Any = _resized(masks, size).float()
        else:
            segmentation = _painted(masks, size)
        results.append(
            {
                "segmentation": runs_by_value(segmentation) if return_coco_annotation else segmentation,
                "segments_info": segments,
            }
        )
    return results


def is_usual(
    self: Any, outputs: Any, threshold: float = 0.5, mask_threshold: float = 0.5,
    overlap_mask_area_threshold: float = 0.8, target_sizes: Any = None, return_coco_annotation: Any = False,
    return_binary_maps: Any = False,
) -> bool:  # fmt: skip
    """Transformers refuses a request for both, and most spellings of a size."""
    sizes = () if target_sizes is None else target_sizes
    are_plain = all(isinstance(size, list | tuple) and all(isinstance(side, int) for side in size) for size in sizes)
    return are_plain and not (return_coco_annotation and return_binary_maps)


def _instances(classes: Tensor, logits: Tensor, threshold: float, size: Sequence[int]) -> tuple[Tensor, list[Any]]:
    """Their masks on the grid, and their descriptions. Only a query whose class passes by itself is resized."""
    queries, count = classes.shape[0], classes.shape[1] - 1
    # Instances are numbered in the order of this very call.
    certainties, pairs = classes.softmax(-1)[:, :-1].flatten().topk(queries, sorted=False)
    (hopeful,) = (certainties >= threshold - SLACK).nonzero().unbind(1)
    if not len(hopeful):
        return logits.new_zeros(0, *GRID, dtype=torch.bool), []
    pairs = pairs[hopeful]
    fine = interpolate(logits[None, pairs // count], GRID, mode="bilinear", align_corners=False)[0]
    packed, dtype = pack_masks(fine), compute_dtype(fine, certainties)
    areas, inside = packed.area(), fine > 0
    scores = certainties[hopeful] * (fine.sigmoid_().mul_(inside).sum((1, 2), dtype=dtype) / (areas + 1e-6))
    table = torch.stack([scores, (pairs % count).to(dtype), _shows(packed, areas, size).to(dtype)], 1).tolist()
    kept = [(row, score, label) for row, (score, label, shows) in enumerate(table) if shows and score >= threshold]
    segments = [
        {"id": number, "label_id": int(label), "was_fused": False, "score": round(score, 6)}
        for number, (_, score, label) in enumerate(kept)
    ]
    return unpack_masks(packed[upload([row for row, *_ in kept], torch.int64, logits.device)]), segments


def _shows(packed: PackedMasks, areas: Tensor, size: Sequence[int]) -> Tensor:
    """An image that is smaller than the grid may miss all of a mask's pixels."""
    smaller = tuple(map(min, size, GRID))
    return areas > 0 if smaller == GRID else _resized(unpack_masks(packed), smaller).flatten(1).amax(1)


def _resized(masks: Tensor, size: Sequence[int]) -> Tensor:
    return interpolate(masks[None].view(torch.uint8), tuple(size), mode="nearest")[0]


def _painted(masks: Tensor, size: Sequence[int]) -> Tensor:
    """On the host, each pixel's last instance or -1. One map is resized, in place of every mask."""
    if not len(masks):
        return torch.full(tuple(size), -1.0)
    numbers = torch.arange(1, len(masks) + 1, dtype=torch.int32, device=masks.device)
    on_grid = (masks * numbers[:, None, None]).amax(0).float() - 1
    return interpolate(on_grid[None, None], tuple(size), mode="nearest")[0, 0].to(torch.get_default_dtype()).cpu()


def runs_by_value(segmentation: Tensor) -> list[list[int]]:
    """For each value, rising, its runs along the rows as a start from 1 and a length. One pass finds them all."""
    pixels = segmentation.detach().flatten()
    starts = pad(pixels[1:] != pixels[:-1], (1, 0), value=True).nonzero()[:, 0]
    values, firsts = pixels[starts].cpu().double().numpy(), starts.cpu().numpy()
    if np.isnan(values).any():
        raise Refusal
    order = np.argsort(values, kind="stable")
    runs, ordered = np.column_stack([firsts + 1, np.diff(firsts, append=len(pixels))])[order], values[order]
    return [part.ravel().tolist() for part in np.split(runs, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1)]


def has_pixels(segmentation: Any) -> bool:
    return isinstance(segmentation, Tensor) and segmentation.numel() > 0
