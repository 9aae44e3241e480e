"""Names that a repository needs in order to import, and that torch or torchvision no longer has."""

import contextlib
from typing import Any
from unittest import mock

import torch
from torch import Tensor


class _Empty:
    @staticmethod
    def apply(tensor: Tensor, shape: list[int]) -> Tensor:
        """Resizes a batch of no maps."""
        return tensor.reshape(shape)


def _empty_tensor_op() -> contextlib.AbstractContextManager[Any]:
    """Deformable DETR reads torchvision 0.2x as 0.2. No torchvision that runs on a supported torch has this name."""
    return mock.patch("torchvision.ops.misc._NewEmptyTensorOp", _Empty, create=True)


def _script() -> contextlib.AbstractContextManager[Any]:
    """All of OpenPCDet's data sets import Argoverse's rotations, which are as good in plain Python."""
    if hasattr(torch.jit, "script"):
        return contextlib.nullcontext()
    return mock.patch("torch.jit.script", lambda function: function, create=True)


# What each module is lent while it loads.
LENT = {"util.misc": _empty_tensor_op, "pcdet.datasets.argo2.argo2_utils.so3": _script}
