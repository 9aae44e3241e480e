"""From a padded batch to a tensor for each image."""

from collections.abc import Sequence

from torch import Tensor


def unpadded(padded: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """`padded[image, :size]` for each image. They are copies, so one that is kept or saved doesn't hold the batch."""
    rows, width = padded.flatten(0, 1), padded.shape[1]
    return [rows.narrow_copy(0, image * width, size) for image, size in enumerate(sizes)]
