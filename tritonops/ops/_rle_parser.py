"""Reads COCO's RLEs on the host, where a damaged one can be named without waiting for a device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tritonops.ops.masks import checked_size
from tritonops.ops.packed_masks import check_mask_size

MAX_DIGITS = 7  # enough for any 32-bit count


def parse_rle(name: str, rle: Any) -> tuple[tuple[int, int], NDArray[np.int32]]:
    """The mask's height and width, and where each of its runs ends."""
    if not isinstance(rle, Mapping):
        raise TypeError(f"{name} must be a dict with 'size' and 'counts', got {type(rle).__name__}")
    if missing := [key for key in ("size", "counts") if key not in rle]:
        raise ValueError(f"{name} must have 'size' and 'counts', but lacks {missing[0]!r}")
    height, width = checked_size(f"{name}['size']", rle["size"])
    check_mask_size(f"{name}['size']", height, width)
    name, given, pixels = f"{name}['counts']", rle["counts"], height * width
    counts = _spelled(name, given) if isinstance(given, str | bytes | bytearray) else _listed(name, given)
    if len(counts) and (counts.min() < 0 or counts.max() > pixels):
        run = np.argmax((counts < 0) | (counts > pixels))
        raise ValueError(f"{name} must have runs of 0 to {pixels} pixels, but run {run} has {counts[run]}")
    ends = counts.cumsum(dtype=np.int64)
    if (total := ends[-1] if len(ends) else 0) != pixels:
        raise ValueError(f"{name} must add up to {height} x {width} = {pixels} pixels, got {total}")
    return (height, width), ends.astype(np.int32)


def _listed(name: str, counts: Any) -> NDArray[Any]:
    wanted = f"{name} must be bytes, a string or a list of integers"
    if not isinstance(counts, list | tuple | np.ndarray | Tensor):
        raise TypeError(f"{wanted}, got {type(counts).__name__}")
    values = counts.tolist() if isinstance(counts, np.ndarray | Tensor) else counts
    if not isinstance(values, list | tuple):
        raise TypeError(f"{wanted}, got a single number")
    for kind in set(map(type, values)):
        if kind is bool or not issubclass(kind, int | np.integer):
            raise TypeError(f"{wanted}, but holds a {kind.__name__}")
    try:
        return np.array(values, np.int64)
    except OverflowError:
        raise ValueError(f"{name} holds a number of more than 64 bits") from None


def _spelled(name: str, text: str | bytes | bytearray) -> NDArray[np.int64]:
    """A character is 48 plus five bits of a signed number, lowest first, plus 32 if the number goes on."""
    codes = np.frombuffer(text.encode(errors="surrogatepass") if isinstance(text, str) else text, np.uint8) - 48
    if not len(codes):
        return np.zeros(0, np.int64)
    if codes.max() >= 64:
        place = int(np.argmax(codes >= 64))
        raise ValueError(f"{name} must have the characters '0' to 'o', got {text[place : place + 1]!r} at {place}")
    if codes[-1] >= 32:
        raise ValueError(f"{name} is cut off in the middle of a number")
    lasts = np.flatnonzero(codes < 32)
    digits = lasts + 1
    digits[1:] -= lasts[:-1] + 1
    if (longest := digits.max()) > MAX_DIGITS:
        raise ValueError(f"{name} has a number of {longest} characters, and none needs more than {MAX_DIGITS}")
    numbers = (codes[lasts] ^ 16).astype(np.int64) - 16  # the last digit has the sign
    for back in range(1, longest):
        longer = np.flatnonzero(digits > back)
        numbers[longer] = 32 * numbers[longer] + (codes[lasts[longer] - back] & 31)
    # From the fourth on, a number is the difference from the run before last.
    numbers[1::2], numbers[2::2] = numbers[1::2].cumsum(), numbers[2::2].cumsum()
    return numbers
