"""Ultralytics lists a batch's objects in one table, with each one's image. The assigner takes them image by image."""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad


def by_image(
    rows: Tensor, owners: Tensor, images: int, classes: int | None = None, kept: Tensor | None = None
) -> Tensor:
    """`[images, most objects, n]`: the `kept` of `rows` `[N, n]` in their order, then zeros. It takes one sync.

    With `classes`, the rows start with a label. The sync also shows labels and `owners` that are out of range.
    """
    if not len(rows):
        return rows.new_zeros(images, 0, rows.shape[1])
    owners = owners.long()
    keys, order = (owners if kept is None else torch.where(kept, owners, images)).sort(stable=True)
    bounds = torch.searchsorted(keys, torch.arange(images + 1, device=rows.device))
    checked = [("batch_idx", owners, images)] + ([] if classes is None else [("cls", rows[:, 0].long(), classes)])
    extremes = [extreme[None] for _, values, _ in checked for extreme in values.aminmax()]
    read = iter(torch.cat([*extremes, bounds]).tolist())
    for name, _, limit in checked:
        lowest, highest = next(read), next(read)
        if lowest < 0 or highest >= limit:
            # Not a ValueError, after which the original would run: our assigner takes such a label for padding.
            raise IndexError(f"{name} must be from 0 to {limit - 1}, got {lowest} to {highest}")
    most = max(end - start for start, end in itertools.pairwise(read))
    places = bounds[:-1, None] + torch.arange(most, device=rows.device)
    return pad(rows[order], (0, 0, 0, 1))[torch.where(places < bounds[1:, None], places, len(rows))]
