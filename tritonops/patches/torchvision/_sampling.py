"""Choosing among the candidates of all images with one sync, where torchvision has several for each image.

The counts change at every step, and torch.compile would guard on each, so what handles them stays eager.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision.models.detection import _utils

from tritonops._core.torch_private import hidden_from_dynamo
from tritonops.patches._engine import is_stock
from tritonops.patches._upload import upload


class Flagged:
    """The true elements of `flags`, which is made of segments of the given lengths. Ranks count those elements."""

    def __init__(self, flags: Tensor, lengths: Sequence[int]) -> None:
        self._running = flags.cumsum(0)
        edges = upload([0, *itertools.accumulate(lengths)], torch.int64, flags.device)
        self.first_ranks: list[int] = torch.nn.functional.pad(self._running, (1, 0))[edges].tolist()
        self.counts = [after - before for before, after in itertools.pairwise(self.first_ranks)]

    def positions(self, ranks: Tensor) -> Tensor:
        return torch.searchsorted(self._running, ranks, right=True)


class Sample(NamedTuple):
    rows: Tensor  # among all images' candidates: the positives in ascending order, then the negatives
    positives: Tensor  # the first part of `rows`
    counts: list[int]  # how many rows each image has


def has_standard_sampler(self: Any, *_: Any, **__: Any) -> bool:
    return is_stock(self.fg_bg_sampler, _utils.BalancedPositiveNegativeSampler, "__call__")


@hidden_from_dynamo
def sample(sampler: Any, labels: Tensor, lengths: list[int]) -> Sample:
    """What `sampler` would choose, from the same random numbers.

    Those are a permutation of each image's positives and one of its negatives, so the host must know their lengths.
    """
    images, quota = len(lengths), sampler.batch_size_per_image
    flagged = Flagged(torch.cat([labels >= 1, labels == 0]), lengths * 2)
    positives = [min(count, int(quota * sampler.positive_fraction)) for count in flagged.counts[:images]]
    negatives = [min(count, quota - taken) for count, taken in zip(flagged.counts[images:], positives, strict=True)]
    ranks = [
        torch.randperm(flagged.counts[segment], device=labels.device)[:wanted] + flagged.first_ranks[segment]
        for image in range(images)
        for segment, wanted in ((image, positives[image]), (images + image, negatives[image]))
    ]
    rows = flagged.positions(torch.cat(ranks).sort().values) % max(labels.shape[0], 1)
    return Sample(rows, rows[: sum(positives)], [sum(pair) for pair in zip(positives, negatives, strict=True)])
