"""Shares one GPU among the tests marked `large_memory`, which each allocate up to 11 GB on it."""

import contextlib
import gc
import sys
import traceback

import pytest
from filelock import FileLock

SMALLEST_CARD = 15e9  # bytes: one such test, beside the contexts and small tests of the other workers


@contextlib.contextmanager
def alone_on(gpu, lock_path):
    """Waits for the other processes that use `lock_path`. `gpu` is a module such as `torch.cuda`."""
    total = gpu.get_device_properties(gpu.current_device()).total_memory
    if total < SMALLEST_CARD:
        pytest.skip(f"needs a GPU with {SMALLEST_CARD / 1e9:.0f} GB of memory, and this one has {total / 1e9:.1f}")
    with FileLock(lock_path):
        try:
            yield
        finally:
            # pytest keeps a failed test's frames, and so its tensors.
            traceback.clear_frames(getattr(sys, "last_traceback", None))
            gc.collect()
            gpu.empty_cache()
