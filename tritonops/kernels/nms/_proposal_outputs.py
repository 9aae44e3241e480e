"""Copying the boxes and scores that NMS kept into padded outputs."""

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.boxes._loading import load_four
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid

BLOCK = tl.constexpr(128)


@triton.jit
def store_decoded(decoded, row, corners, score, mask) -> None:
    """Fills rows of a contiguous [B, N, 5] tensor, counted through all images."""
    for i in tl.static_range(4):
        tl.store(decoded + 5 * row + i, corners[i], mask)
    tl.store(decoded + 5 * row + 4, score, mask)


@kernel()
def _gather_kernel(decoded, kept, counts, out_boxes, out_scores, count, width, AS_ROIS: tl.constexpr) -> None:
    image, first = list_and_start(width, BLOCK)
    rank = first + tl.arange(0, BLOCK)
    row, wanted = image * width + rank, rank < width
    if AS_ROIS:
        rank %= tl.maximum(tl.load(counts + image), 1).to(tl.int32)
        tl.store(out_boxes + 5 * row, image, wanted)
        out_boxes += 5 * row + 1
    else:
        out_boxes += 4 * row
    source = tl.load(kept + image * width + rank, wanted, -1)
    decoded += 5 * (image * count + source)
    corners = load_four(decoded, 1, source >= 0, decoded.dtype.element_ty)
    for i in tl.static_range(4):
        tl.store(out_boxes + i, tl.where(source >= 0, corners[i], 0), wanted)
    tl.store(out_scores + row, tl.load(decoded + 4, source >= 0, -1 if AS_ROIS else 0), wanted)


def gather_kept(decoded: Tensor, kept: Tensor, counts: Tensor, *, as_rois: bool) -> tuple[Tensor, Tensor]:
    """The boxes [B, K, 4] and scores [B, K] at `kept` [B, K] in `decoded` [B, N, 5], padded with zeros.

    With `as_rois` they are MXNet's [B * K, 5] and [B * K, 1]: the image's index comes first, and the kept rows repeat.
    """
    images, width = kept.shape
    if as_rois:
        boxes, scores = decoded.new_empty(images * width, 5), decoded.new_empty(images * width, 1)
    else:
        boxes, scores = decoded.new_empty(images, width, 4), decoded.new_empty(images, width)
    _gather_kernel.launch(
        list_grid(images, width, BLOCK.value), decoded, kept, counts, boxes, scores, decoded.shape[1], width, as_rois
    )
    return boxes, scores
