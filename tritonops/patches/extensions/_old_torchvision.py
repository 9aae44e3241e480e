"""Deformable DETR's `util/misc.py` reads torchvision 0.2x as 0.2, and imports a name from those days.

No torchvision that runs on a supported torch has it, so no pin would help.
"""

import contextlib
from typing import Any
from unittest import mock

from torch import Tensor

NAME = "_NewEmptyTensorOp"


class _Empty:
    @staticmethod
    def apply(tensor: Tensor, shape: list[int]) -> Tensor:
        """Resizes a batch of no maps."""
        return tensor.reshape(shape)


def its_name_back() -> contextlib.AbstractContextManager[Any]:
    return mock.patch(f"torchvision.ops.misc.{NAME}", _Empty, create=True)
