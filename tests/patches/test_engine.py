"""The patch engine, on a library made up for it."""

import copy
import dataclasses
import functools
import importlib
import pickle
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tritonops.__main__ import main
from tritonops.patches._engine import Library, Part, installation, parts, patch_library
from tritonops.patches._engine.fingerprint import fingerprint
from tritonops.patches._engine.places import locate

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
FORWARD = {"name": "code.Model.forward", "covers": ("code.Model.inner", "code.helper")}


def ours(*args):
    return "ours"


@pytest.fixture
def toy(tmp_path, monkeypatch):
    (tmp_path / "toy").mkdir()
    for name, text in ("__init__", "__version__ = '1.0'"), ("code", SOURCE), ("user", "from toy.code import loss"):
        (tmp_path / f"toy/{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(parts.DECLARED_IN, "toy", "toy.parts")
    yield importlib.import_module("toy.code")
    for name in "toy", "toy.code", "toy.user", "toy.parts":
        sys.modules.pop(name, None)


def known(name, replacement=ours, covers=(), **options):
    found = fingerprint(*(locate(f"toy.{each}").get() for each in (name, *covers)))
    return Part(name, replacement, {"another version", found}, covers=covers, **options)


def declare(*listed):
    sys.modules["toy.parts"] = types.SimpleNamespace(LIBRARY=Library("toy", listed, importers=("toy",)))


def patch(*listed):
    declare(*listed)
    return patch_library("toy")


def test_a_function_is_followed_and_copies_end_with_the_patch(toy):
    original = toy.loss
    with patch(known("code.loss")):
        user, kept = importlib.import_module("toy.user"), toy.loss
        assert (user.loss(0), kept(0)) == ("ours", "ours")
    assert (user.loss, toy.loss, kept(0)) == (original, original, "theirs")


def test_static_class_and_inherited_methods(toy):
    before = dict(vars(toy.Model)), dict(vars(toy.Child))
    names = "code.Model.static", "code.Model.bound", "code.Child.inner"
    with patch(*(known(name, lambda *args: args) for name in names)):
        child = toy.Child()
        assert (child.static(1), child.bound(1), child.inner()) == ((1,), (toy.Child, 1), (child,))
        assert toy.Model().inner() == "theirs"
    assert (vars(toy.Model), vars(toy.Child)) == before


def test_held_functions_stay_out_of_pickles(toy):
    old = toy.Model()
    with patch(known("code.core", held_as=("code.Model.core",))):
        new, custom = toy.Model(), toy.Model()
        custom.core = abs
        assert {old.core(0), new.core(0), copy.deepcopy(new).core(0)} == {"ours"}
        assert custom.core is abs
        saved = [pickle.dumps(old), pickle.dumps(new), pickle.dumps(new.core)]
    assert new.core is toy.core
    assert not any(b"tritonops" in data for data in saved)
    assert [getattr(loaded, "core", loaded) for loaded in map(pickle.loads, saved)] == [toy.core] * 3


def test_covered_code_that_a_user_changes_still_runs(toy):
    class Subclass(toy.Model):
        def inner(self):
            return "subclass"

    with patch(known(**FORWARD)):
        model = toy.Model()
        model.inner = lambda: "attribute"
        assert (toy.Child()(0), Subclass()(0), model(0)) == ("ours", "subclass", "attribute")
        toy.helper = lambda: "replaced"
        assert toy.Child()(0) == "replaced"
        toy.Model.forward = ours
    assert toy.Model.forward is ours


def test_a_wrapper_from_before_the_patch_still_runs(toy):
    part = known(**FORWARD)
    toy.helper = functools.wraps(toy.helper)(lambda: "wrapper")
    with pytest.warns(UserWarning, match="other code has wrapped it"), patch(part):
        assert toy.Model()(0) == "wrapper"


def test_applies_and_the_original(toy):
    part = known("code.loss", lambda original, x: original(x).upper(), takes_original=True, applies=lambda x: x > 0)
    with patch(part):
        assert (toy.loss(x=1), toy.loss(0)) == ("THEIRS", "theirs")


def test_a_refused_call_is_retried_unless_that_is_unsafe(toy):
    with patch(known("code.loss", int), known("code.core", int, retries=False)):
        with pytest.warns(UserWarning, match="left a call of loss to toy: invalid literal"):
            assert toy.loss("x") == "theirs"
        with pytest.raises(ValueError, match="invalid literal"):
            toy.core("x")


def test_compiled_code_follows_the_patch(toy):
    model = toy.Model()
    compiled = torch.compile(lambda x: x + len(model(x) + model.core(x)), backend="eager", fullgraph=True)
    with patch(known(**FORWARD), known("code.core", held_as=("code.Model.core",))):
        assert compiled(torch.zeros(())) == len("oursours")
    assert compiled(torch.zeros(())) == len("theirstheirs")


def test_strict_export_gets_the_original(toy):
    class Counting(toy.Model):
        def forward(self, x):
            return x + len(toy.loss(x) + self.core(x))

    with patch(known("code.loss"), known("code.core", held_as=("code.Model.core",))):
        graph = torch.export.export(Counting(), (torch.zeros(()),), strict=True).module()
    assert graph(torch.zeros(())) == len("theirstheirs")


def test_unknown_code_warns_once_and_is_reported(toy, capsys, recwarn):
    unknown = dataclasses.replace(known("code.core"), known={"another version"})
    with patch(known("code.loss"), unknown, Part("newer.loss", ours, optional=True)) as first, patch_library("toy"):
        assert (first.replaced, list(first.skipped)) == (("toy.code.loss",), ["toy.code.core", "toy.newer.loss"])
        assert (toy.loss(0), toy.core(0)) == ("ours", "theirs")
    reason = f"its code, {fingerprint(toy.core)}, is of no version that tritonops knows"
    assert [str(w.message) for w in recwarn] == [
        f"tritonops left these parts of toy 1.0 alone: toy.code.core ({reason})"
    ]
    assert main(["patches", "toy"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "toy 1.0: patch_toy() knows 1 of 3 parts",
        "  known       code.loss",
        f"  left alone  code.core: {reason}",
        "  left alone  newer.loss: this version lacks it",
    ]


def test_the_report_on_missing_and_broken_libraries(tmp_path, monkeypatch, capsys):
    (tmp_path / "broken.py").write_text("import absent")
    monkeypatch.syspath_prepend(tmp_path)
    for name in "absent", "broken":
        monkeypatch.setitem(parts.DECLARED_IN, name, "")
    assert main(["patches", "absent", "broken"]) == 0
    assert capsys.readouterr().out.split("\n\n") == [
        "absent: not installed",
        "broken: installed, but can't be imported (No module named 'absent')\n",
    ]
    with pytest.raises(SystemExit):
        main(["patches", "other"])
    assert "LIBRARY must be one of" in capsys.readouterr().err


def test_patches_from_two_threads_are_undone(toy, monkeypatch):
    original, barrier, stand_in = toy.loss, threading.Barrier(2), installation.stand_in
    declare(known("code.loss"), known("code.core"))
    monkeypatch.setattr(installation, "stand_in", lambda *args: time.sleep(0.05) or stand_in(*args))

    def together(action):
        barrier.wait(10)
        return action()

    with ThreadPoolExecutor(2) as pool:
        patches = list(pool.map(together, [lambda: patch_library("toy")] * 2))
        assert [each.replaced for each in patches] == [("toy.code.loss", "toy.code.core")] * 2
        assert toy.loss.__wrapped__ is original
        list(pool.map(together, [each.undo for each in patches]))
    assert toy.loss is original


def test_a_patch_waits_for_an_import_that_patches(toy, tmp_path):
    """Under `run`, a thread asks for a patch in the middle of an import that another thread's patch needs."""
    (tmp_path / "toy/late.py").write_text("import toy\ntoy.on_import()\n")
    importing, patches = threading.Event(), []

    def on_import():
        importing.set()
        time.sleep(0.1)
        patches.append(patch_library("toy"))

    sys.modules["toy"].on_import = on_import
    declare(known("code.loss"), Part("late.loss", ours, optional=True))
    threads = [
        threading.Thread(target=lambda: importlib.import_module("toy.late"), daemon=True),
        threading.Thread(target=lambda: importing.wait(10) and patches.append(patch_library("toy")), daemon=True),
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(10)
    assert [each.replaced for each in patches] == [("toy.code.loss",)] * 2
    patches[0].undo()
    del sys.modules["toy.late"]
    assert toy.loss(0) == "theirs"


def test_parts_that_are_broken_or_something_else_are_skipped(toy, tmp_path):
    (tmp_path / "toy/broken.py").write_text("raise RuntimeError('built for another torch')")
    odd = Part("broken.loss", ours), Part("code.TABLE", ours, like=ours), Part("code.core", ours, covers=("broken.a",))
    with pytest.warns(UserWarning, match="left these parts"), patch(known("code.loss"), *odd) as made:
        assert (made.replaced, len(made.skipped), toy.loss(0)) == (("toy.code.loss",), 3, "ours")


@pytest.mark.parametrize("source", ["import absent", "raise OSError('undefined symbol')", ""])
def test_a_broken_or_old_library_is_left_alone(tmp_path, monkeypatch, capsys, source):
    (tmp_path / "aged.py").write_text(source)
    (tmp_path / "aged_parts.py").write_text("from aged import newer")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(parts.DECLARED_IN, "aged", "aged_parts")
    with pytest.warns(UserWarning, match="left all of aged alone"), patch_library("aged") as made:
        assert (made.replaced, list(made.skipped)) == ((), ["aged.*"])
    assert main(["patches", "aged"]) == 0
    assert "can't" in capsys.readouterr().out
    sys.modules.pop("aged", None)


def test_a_library_that_is_not_installed_is_an_error():
    with pytest.raises(ImportError, match="patch_absent needs absent to be installed"):
        patch_library("absent")
