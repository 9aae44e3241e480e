"""The types in which the reference computes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def compute_type(*arrays: Array) -> np.dtype[Any]:
    """float64 if any array has it; float32 for everything else, integers included."""
    return np.dtype(np.float64 if any(array.dtype == np.float64 for array in arrays) else np.float32)
