"""`sam2._C`, which fills the holes in SAM 2's masks."""

from torch import Tensor

from tritonops._core.checks import check_tensor
from tritonops.ops.components import connected_components
from tritonops.ops.packed_masks import MASK_TYPES

__all__ = ["get_connected_componnets"]


def get_connected_componnets(inputs: Tensor) -> list[Tensor]:
    """SAM 2 spells it so. Its labels are other numbers, for the same pieces."""
    check_tensor("inputs", inputs, "N", 1, "H", "W", dtypes=MASK_TYPES)
    return [result[:, None] for result in connected_components(inputs[:, 0])]
