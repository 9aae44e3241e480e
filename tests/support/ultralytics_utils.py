"""Ultralytics' own functions, as peers."""

import os

import pytest


def ultralytics_utils(module):
    """Skips the test if Ultralytics isn't installed."""
    os.environ["YOLO_OFFLINE"] = "1"  # or its import looks up public hosts
    return pytest.importorskip(f"ultralytics.utils.{module}")
