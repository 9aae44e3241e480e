"""The size of packed masks, which declarations and launchers share. `_words.py` describes the layout."""

import torch
from torch import Tensor


def record_length(height: int, width: int) -> int:
    bands = (height + 31) // 32
    return 4 * ((3 * bands + 3) // 4 + bands * ((width + 3) // 4))


def empty_words(like: Tensor, count: int, height: int, width: int) -> Tensor:
    return like.new_empty(count, record_length(height, width), dtype=torch.int32)
