"""COCO's run-length encoding of masks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._core.checks import checked_host_values
from tritonops._core.torch_private import hidden_from_dynamo
from tritonops._core.wrapper import operator, unknown_size
from tritonops.kernels.masks.outputs import empty_words
from tritonops.ops._rle_parser import parse_rle
from tritonops.ops.packed_masks import PackedMasks, checked_shape, words_of


def encode_rle(masks: Tensor | PackedMasks) -> list[dict[str, Any]]:
    """COCO's compressed RLE of each mask, byte for byte as pycocotools' `encode` gives it.

    Only the text goes to the host. It takes two host syncs: for the number of runs, and for the text.

    Args:
        masks: `[N, H, W]`, dense or packed. A dense mask is set where it is above 0.

    Returns:
        A dict `{"size": [H, W], "counts": bytes}` for each mask. For JSON, call `decode()` on the bytes.
    """
    count, height, width = checked_shape("masks", masks)
    if not count:
        return []
    ends = _mask_runs(words_of(masks, height, width), height, width)
    runs, pixels = ends.shape[0], height * width
    text = _rle_text(ends, pixels, _most_characters(runs, count * pixels) + count).numpy(force=True).tobytes()
    rles, start = [], 0
    for _ in range(count):
        stop = text.find(b"\n", start)  # many times quicker than `split`
        rles.append({"size": [height, width], "counts": text[start:stop]})
        start = stop + 1
    return rles


def _most_characters(runs: int, pixels: int) -> int:
    """A bound, since the exact length would cost a third sync.

    No number exceeds the longer of two runs, so their sizes add up to at most twice the pixels. A number takes a
    character for every five bits, so they take the most when all are equal.
    """
    return runs * ((2 * pixels // runs + 1).bit_length() + 6) // 5


@hidden_from_dynamo  # it parses text
def decode_rle(
    rles: Sequence[Mapping[str, Any]] | Mapping[str, Any], device: torch.device | str | int | None = None
) -> PackedMasks:
    """The masks of COCO's RLEs, compressed or not. Only their runs go to the device, and it makes no host sync.

    A damaged RLE raises an error that names it, before any memory is taken for masks.

    Args:
        rles: dicts `{"size": [H, W], "counts": ...}` of one size, or one such dict. `counts` is bytes, a string, or a
            list of the runs' lengths.
        device: where to decode them. The default is torch's.

    Returns:
        `PackedMasks` of shape `[N, H, W]`, which is `[0, 0, 0]` for an empty list.
    """
    rles = [rles] if isinstance(rles, Mapping) else rles
    if not isinstance(rles, Sequence) or isinstance(rles, str | bytes):
        raise TypeError(f"rles must be a list of dicts, got {type(rles).__name__}")
    target = _checked_device(device)
    size, runs = (0, 0), [np.zeros(0, np.int32)]
    for index, rle in enumerate(rles):
        own_size, ends = parse_rle(f"rles[{index}]", rle)
        if index and own_size != size:
            raise ValueError(f"rles[{index}] must have the size of rles[0], {list(size)}, got {list(own_size)}")
        size = own_size
        runs.append(ends)
    arrays = map(torch.from_numpy, (np.concatenate(runs), np.cumsum(list(map(len, runs)), dtype=np.int64)))
    all_ends, bounds = (checked_host_values("rles", array, array.dtype, target) for array in arrays)
    return PackedMasks(_runs_to_masks(all_ends, bounds, *size), *size)


def _checked_device(device: Any) -> torch.device:
    try:
        return torch.get_default_device() if device is None else torch.device(device)
    except (TypeError, RuntimeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"device must name a device of torch's, got {device!r:.80}") from error


@operator("masks.rle", "_ _", syncs=True)
def _mask_runs(masks: Tensor, height: int, width: int) -> Tensor:
    """Where each run of each mask ends, counted down the columns. A mask's first run is clear, and may be empty."""
    return masks.new_empty(unknown_size())


@operator("masks.rle", "_")
def _rle_text(ends: Tensor, pixels: int, capacity: int) -> Tensor:
    """A line for each mask, and then zeros."""
    return ends.new_empty(capacity, dtype=torch.uint8)


@operator("masks.rle", "_, _")
def _runs_to_masks(ends: Tensor, bounds: Tensor, height: int, width: int) -> Tensor:
    """Mask i has the runs `ends[bounds[i] : bounds[i + 1]]`."""
    return empty_words(ends, bounds.shape[0] - 1, height, width)
