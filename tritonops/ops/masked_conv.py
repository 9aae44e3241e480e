"""Convolution at chosen positions only. The public function is in `tritonops.compat.mmcv`."""

from collections.abc import Sequence

from torch import Tensor

from tritonops._core.wrapper import operator


@operator("deformable.masked_conv")
def masked_conv2d(
    features: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]
) -> Tensor:
    return features.new_empty(mask.shape[0], weight.shape[0], *mask.shape[1:])
