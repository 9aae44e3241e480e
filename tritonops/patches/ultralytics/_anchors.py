"""A head's anchor points, without the two uploads and the sync that Ultralytics spends on each level."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops.patches._upload import are_numbers, upload


def make_anchors(feats: Sequence[Tensor], strides: Any, grid_cell_offset: float = 0.5) -> tuple[Tensor, Tensor]:
    dtype, device = feats[0].dtype, feats[0].device
    cells = upload(_cells(tuple(level.shape[2:] for level in feats)), torch.int32, device)
    return cells[:, :2].to(dtype) + grid_cell_offset, upload(strides, dtype, device)[cells[:, 2:]]


def applies(feats: Any, strides: Any, grid_cell_offset: float = 0.5) -> bool:
    """Exporters pass sizes in place of maps."""
    return (
        not torch.compiler.is_compiling()
        and isinstance(feats, list)
        and (isinstance(strides, Tensor) or are_numbers(strides))
        and 0 < len(feats) <= len(strides)
    )


@functools.lru_cache(maxsize=32)
def _cells(sizes: tuple[tuple[int, int], ...]) -> np.ndarray:
    """`[A, 3]`: each cell's column, row and level."""
    levels = []
    for level, size in enumerate(sizes):
        rows, columns = np.indices(size).reshape(2, -1)
        levels.append(np.column_stack([columns, rows, np.full_like(rows, level)]))
    return np.concatenate(levels, dtype=np.int32)
