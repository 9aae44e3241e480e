"""From a padded batch to a tensor for each image."""

from collections.abc import Sequence

import torch
from torch import Tensor


def unpadded(padded: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """`padded[image, :size]` for each image. They are copies, so one that is kept or saved doesn't hold the batch."""
    _, width, *row = padded.shape
    rows = padded.flatten(0, 1)
    if padded.requires_grad:  # torch 2.11 has no derivative of `narrow_copy`
        return [rows.narrow(0, image * width, size).clone() for image, size in enumerate(sizes)]
    if len(sizes) <= 2 or torch.compiler.is_compiling():
        return [rows.narrow_copy(0, image * width, size) for image, size in enumerate(sizes)]
    # On CUDA this is one launch for the batch. It must split all of `rows`, so the padding goes to spare pieces.
    results = [rows.new_empty(size, *row) for size in sizes]
    spares = {size: rows.new_empty(width - size, *row) for size in set(sizes) if size < width}
    lengths, pieces = [], []
    for result, size in zip(results, sizes, strict=True):
        if size:
            lengths.append(size)
            pieces.append(result)
        if size < width:
            lengths.append(width - size)
            pieces.append(spares[size])
    if pieces:
        torch.split_with_sizes_copy(rows, lengths, out=pieces)
    return results
