"""Ultralytics lists a batch's objects in one table, with each one's image. The assigner takes them image by image."""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad


def by_image(
    rows: Tensor, owners: Tensor, images: int, kept: Tensor | None = None, question: Tensor | None = None
) -> tuple[Tensor, bool]:
    """`[images, most objects, n]`: the `kept` of `rows` `[N, n]` in their order, then zeros. It takes one sync.

    That also reads the answer to `question`, a bool on the device, which is the second result.
    """
    if not len(rows):
        return rows.new_zeros(images, 0, rows.shape[1]), True
    owners = owners.long()
    keys, order = (owners if kept is None else torch.where(kept, owners, images)).sort(stable=True)
    bounds = torch.searchsorted(keys, torch.arange(images + 1, device=rows.device))
    extremes = (owners if kept is None else owners * kept).aminmax()
    asked = [] if question is None else [question.long()]
    read = torch.cat([bounds, torch.stack([*extremes, *asked])]).tolist()
    starts, (lowest, highest, *answer) = read[: images + 1], read[images + 1 :]
    if lowest < 0 or highest >= images:
        # After a ValueError the original runs, and it reads a negative index from the end.
        error = IndexError if highest >= images else ValueError
        raise error(f"batch_idx must be from 0 to {images - 1}, got {lowest} to {highest}")
    most = max(end - start for start, end in itertools.pairwise(starts))
    places = bounds[:-1, None] + torch.arange(most, device=rows.device)
    return pad(rows[order], (0, 0, 0, 1))[torch.where(places < bounds[1:, None], places, len(rows))], all(answer)
