"""The connected components of masks."""

from torch import Tensor

from tritonops._core.checks import checked_int
from tritonops._core.wrapper import operator
from tritonops.ops.packed_masks import PackedMasks, checked_shape, words_of


def connected_components(masks: Tensor | PackedMasks, connectivity: int = 8) -> tuple[Tensor, Tensor]:
    """Labels the connected pieces of each mask, and measures them. It makes no host sync.

    Args:
        masks: `[N, H, W]`, dense or packed. A dense mask is set where it is above 0.
        connectivity: 8 joins pixels that share an edge or a corner, and 4 only those that share an edge.

    Returns:
        int32 labels and areas, both `[N, H, W]` and 0 on the background. A pixel's label is 1 plus the row-major index
        of its component's first pixel, and its area is the number of pixels in that component.
    """
    _, height, width = checked_shape("masks", masks)
    neighbours = checked_int("connectivity", connectivity, None)
    if neighbours not in (4, 8):
        raise ValueError(f"connectivity must be 4 or 8, got {neighbours}")
    return _connected_components(words_of(masks, height, width), height, width, neighbours == 8)


@operator("masks.components", "_ _")
def _connected_components(masks: Tensor, height: int, width: int, diagonal: bool) -> tuple[Tensor, Tensor]:
    return masks.new_empty(masks.shape[0], height, width), masks.new_empty(masks.shape[0], height, width)
