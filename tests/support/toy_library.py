"""A library made up for the patch engine's tests, and patches of it."""

import importlib
import sys
import types

import pytest

from tritonops.patches._engine import fingerprint, patch_library, recognition
from tritonops.patches._engine.places import locate
from tritonops.patches._libraries import LIBRARIES, Library

SOURCE = """
import torch

def loss(x):
    return "theirs"

def core(x):
    return "theirs"

def helper():
    return "theirs"

TABLE = {"a": loss, "b": loss}

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.core, self.loss = core, TABLE["a"]

    @torch.no_grad()
    def forward(self, x):
        return self.inner()

    def inner(self):
        return helper()

    @staticmethod
    def static(x):
        return "theirs"

    @classmethod
    def bound(cls, x):
        return "theirs"

class Child(Model):
    pass
"""


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Its module `code`. We have read none of it until a test calls `read`."""
    (tmp_path / "toy").mkdir()
    for name, text in {
        "__init__.py": "__version__ = '1.0'",
        "code.py": SOURCE,
        "user.py": "from toy.code import loss",
        "fingerprints.json": '{"releases": {"toy": ["0.8", "0.9"]}, "functions": {}}',
    }.items():
        (tmp_path / "toy" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    library = Library("toy", ("core", "loss"), ("toy",), importers=("toy",), home="toy")
    monkeypatch.setitem(LIBRARIES, "toy", library)
    yield importlib.import_module("toy.code")
    for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
        del sys.modules[name]
    fingerprint.known_in.cache_clear()


def read(*names):
    for place in (locate(f"toy.{name}") for name in names):
        digests = ["another version", recognition.digest(LIBRARIES["toy"], place.get())]
        fingerprint.known_in("toy")["functions"][place.full_name] = digests


def declare(*parts):
    sys.modules["toy._parts"] = types.SimpleNamespace(PARTS=parts)


def patch(*parts, **selection):
    declare(*parts)
    return patch_library("toy", **selection)
