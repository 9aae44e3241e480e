"""Packages as a clone has them, without their compiled modules."""

import contextlib
import importlib
import sys

import pytest

import tritonops

PACKAGES = "groundingdino", "detectron2", "DCNv4", "pointnet2_ops", "sam2"


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """Writes files beside those empty packages. Whatever is imported from there is forgotten afterwards."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    write({f"{package}/__init__.py": "" for package in PACKAGES})
    write({"dcn_v2.py": "import _ext as backend\ndef forward(*args): return backend.dcn_v2_forward(*args)"})
    monkeypatch.syspath_prepend(tmp_path)
    yield write
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(getattr(module, "__dict__", {}).get("__spec__")):
            del sys.modules[name]


@contextlib.contextmanager
def supplied(name):
    with tritonops.patch_extensions():
        yield importlib.import_module("dcn_v2").backend if name == "_ext" else importlib.import_module(name)
