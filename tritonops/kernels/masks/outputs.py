"""The size of packed masks, which declarations and launchers share. `_words.py` describes the layout."""

import torch
from torch import Tensor


def empty_words(like: Tensor, count: int, height: int, width: int) -> Tensor:
    bands = (height + 31) // 32
    return like.new_empty(count, 4 * ((3 * bands + 3) // 4 + bands * ((width + 3) // 4)), dtype=torch.int32)
