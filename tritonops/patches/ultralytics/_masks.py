"""The loss of instance masks, with one sync for the batch in place of several for each image."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from tritonops._core.dtypes import compute_dtype
from tritonops._core.torch_private import hidden_from_dynamo
from tritonops.patches._upload import upload


@hidden_from_dynamo  # the sizes change with every batch
def loss(
    self: Any, fg_mask: Tensor, masks: Tensor, target_gt_idx: Tensor, target_bboxes: Tensor, batch_idx: Tensor,
    proto: Tensor, pred_masks: Tensor, imgsz: Tensor,
) -> Tensor:  # fmt: skip
    """The mean over foreground anchors of a mask's cross entropy within its object's box, per unit of that area."""
    device, (height, width) = proto.device, proto.shape[2:]
    counts = fg_mask.sum(1).tolist()
    if not any(counts):
        raise ValueError("fg_mask must have some foreground")
    # `nonzero` would wait again, and not every device has `nonzero_static`.
    places = torch.searchsorted(fg_mask.flatten().cumsum(0), torch.arange(sum(counts), device=device), right=True)
    chosen = places // fg_mask.shape[1], places % fg_mask.shape[1]
    objects = target_gt_idx[chosen]
    if self.overlap:  # one map for each image, in which objects are numbered from 1
        keys = objects[:, None, None] + 1
    else:
        owners, order = batch_idx.flatten().to(device).long().sort(stable=True)
        keys = order[torch.searchsorted(owners, chosen[0]) + objects]

    boxes = target_bboxes[chosen] / imgsz.flip(0).repeat(2)
    left, top, right, bottom = (boxes * upload([width, height] * 2, boxes.dtype, device))[..., None].unbind(1)
    columns, rows = _between(left, right, width), _between(top, bottom, height)

    # Image by image, since padding to the most crowded one would multiply the memory.
    dtype, row_sums = compute_dtype(proto), []
    parts = (tensor.split(counts) for tensor in (pred_masks[chosen], keys, columns[:, None]))
    for image, basis, coefficients, key, inside in zip(itertools.count(), proto.flatten(2), *parts):
        if len(key):
            logits = (coefficients @ basis).unflatten(1, (height, width)).to(dtype)
            wanted = (masks[image] == key if self.overlap else masks[key]).to(dtype)
            row_sums.append((binary_cross_entropy_with_logits(logits, wanted, reduction="none") * inside).sum(2))
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    return ((torch.cat(row_sums) * rows).sum(1) / areas).mean() / (height * width)


def _between(start: Tensor, end: Tensor, size: int) -> Tensor:
    cells = torch.arange(size, device=start.device)
    return (cells >= start) & (cells < end)
