"""Ultralytics' own functions, as peers."""

from tests.support.ultralytics_sandbox import import_ultralytics


def ultralytics_utils(module):
    """Skips the test if Ultralytics isn't installed."""
    return getattr(import_ultralytics().utils, module)
