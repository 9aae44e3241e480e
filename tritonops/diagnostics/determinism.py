"""Switches torch's deterministic mode for a block of code."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def deterministic_algorithms(enabled: bool = True) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    if enabled == before:  # the first switch imports torch's compiler, which takes seconds
        yield
        return
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warn_only)
