"""Patching a library as if we had read none of its code."""

import contextlib
import warnings
from unittest import mock

import tritonops
from tritonops.patches._engine.fingerprint import known_in
from tritonops.patches._libraries import LIBRARIES


@contextlib.contextmanager
def patched_unread(name, **selection):
    """Inside, any warning of ours is an error."""
    with warnings.catch_warnings(), mock.patch.dict(known_in(LIBRARIES[name].package)["functions"], clear=True):
        warnings.filterwarnings("error", "tritonops")
        warnings.filterwarnings("ignore", "tritonops left these parts")
        with getattr(tritonops, f"patch_{name}")(**selection) as patch:
            yield patch
