"""Keeps Ultralytics off the network and out of the home folder, and undoes what it does to the process."""

import contextlib
import functools
import os
import random
import socket
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import torch

_home = tempfile.TemporaryDirectory(prefix="ultralytics-")
# Older releases take no other word than "true".
VARIABLES = {
    "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false", "YOLO_CONFIG_DIR": _home.name,
}  # fmt: skip


@contextlib.contextmanager
def sandbox():
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(mock.patch.dict(os.environ, VARIABLES))
        enter(warnings.catch_warnings())
        enter(np.printoptions())
        enter(torch._tensor_str.printoptions())
        enter(torch.random.fork_rng(devices=[]))
        for owner, name in [(torch, "save"), (PIL.Image, "open")]:
            enter(mock.patch.object(owner, name, getattr(owner, name)))
        for owner, name in [
            (torch.backends.cudnn, "deterministic"),
            (torch.utils.deterministic, "fill_uninitialized_memory"),
        ]:
            stack.callback(setattr, owner, name, getattr(owner, name))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(os.chdir, os.getcwd())
        os.chdir(_home.name)
        refusal = mock.Mock(side_effect=OSError("tests have no network"))
        enter(mock.patch.object(socket, "getaddrinfo", refusal))
        enter(mock.patch.object(socket.socket, "connect", refusal))
        yield
        refusal.assert_not_called()  # Ultralytics swallows such errors


@functools.cache
def import_ultralytics():
    with sandbox():
        ultralytics = pytest.importorskip("ultralytics")
        folders = {f"{name}_dir": str(Path(_home.name, name)) for name in ("datasets", "weights", "runs")}
        # Its switches are analytics and the experiment trackers.
        switches = {name: False for name, value in ultralytics.settings.items() if value is True}
        ultralytics.settings.update(folders | switches)
        import ultralytics.models

    return ultralytics


@pytest.fixture(autouse=True)
def sandboxed():
    """For every test of a module that imports it."""
    with sandbox(), mock.patch("ultralytics.data.utils.check_font"):  # which downloads one
        yield
