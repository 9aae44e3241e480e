"""Other libraries' signatures over tritonops' operators. None of those libraries needs to be installed."""

from tritonops.compat import mmcv, ultralytics

__all__ = ["mmcv", "ultralytics"]
