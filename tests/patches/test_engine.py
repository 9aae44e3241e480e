"""The patch engine, on a library made up for it."""

import copy
import functools
import importlib
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tritonops
from tests.support.toy_library import declare, patch, read, toy  # noqa: F401
from tritonops.__main__ import main
from tritonops.patches._engine import Part, installation, patch_library
from tritonops.patches._engine.survey import survey_all
from tritonops.patches._libraries import LIBRARIES, Library, Selection

FORWARD = {"name": "code.Model.forward", "covers": ("code.Model.inner", "code.helper")}


def ours(*args):
    return "ours"


def known(name, replacement=ours, covers=(), kind="loss", **options):
    read(name, *covers)
    return Part(kind, name, replacement, covers=covers, **options)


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
    read("code.Model.forward")
    unknown = Part("core", "code.Model.forward", ours, covers=("code.Model.inner", "code.gone"))
    lacking = Part("loss", "newer.loss", ours, optional=True)
    with patch(known("code.loss"), unknown, lacking) as first, patch_library("toy"):
        assert first.replaced == ("toy.code.loss",)
        assert list(first.skipped) == ["toy.code.Model.forward", "toy.newer.loss"]
        assert (toy.loss(0), toy.Model()(0)) == ("ours", "theirs")
    reason = "toy.code.Model.forward (Model.inner and gone differ from toy 0.8 or 0.9)"
    assert [str(w.message) for w in recwarn] == [f"tritonops left these parts of toy 1.0 alone: {reason}"]
    assert main(["patches", "toy"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "toy 1.0: patch_toy() replaces 1 of 2 parts",
        "  names for only and skip: core, loss",
        f"  left alone: {reason}",
    ]


def test_only_and_skip(toy):
    def results():
        return [toy.loss(0), toy.core(0), toy.Model()(0), toy.helper()].count("ours"), toy.loss(0)

    original = toy.loss
    declare(known("code.loss"), known("code.core", kind="core"), known(**FORWARD, kind="core", includes=("loss",)))
    with patch_library("toy", only="loss") as first:
        assert (results(), first.replaced, first.skipped) == ((1, "ours"), ("toy.code.loss",), {})
        with patch_library("toy", skip=iter(["loss"])):
            assert (results(), toy.loss) == ((1, "theirs"), original)
        with patch_library("toy"):
            assert results() == (3, "ours")
        with patch_library("toy", only=[]):
            assert results() == (0, "theirs")
        assert results() == (1, "ours")
    assert toy.loss is original


def test_a_part_that_covers_another_outlasts_its_coming_and_going(toy):
    declare(known(**FORWARD), known("code.helper", lambda: "helped", kind="core"))
    with patch_library("toy", only="loss"):
        with patch_library("toy"):
            assert (toy.Model()(0), toy.helper()) == ("ours", "helped")
        assert (toy.Model()(0), toy.helper()) == ("ours", "theirs")


@pytest.mark.parametrize("argument", ["only", "skip"])
def test_a_name_that_is_no_part(toy, argument):
    with pytest.raises(ValueError, match=f"{argument} must be among core, loss; got 'nms'"):
        patch_library("toy", **{argument: ["loss", "nms"]})
    with pytest.raises(TypeError, match=f"{argument} must be a name or a list of them, got bool"):
        patch_library("toy", **{argument: True})


@pytest.mark.parametrize("name", LIBRARIES)
def test_the_short_names_are_those_of_the_parts(name):
    pytest.importorskip(name)
    library = LIBRARIES[name]
    parts = [verdict.part for verdict in survey_all(library, Selection()).values()]
    assert {kind for part in parts for kind in (part.kind, *part.includes) if kind} == set(library.kinds)
    declared = importlib.import_module(f"{library.package}._parts").PARTS
    assert [part.name for part in declared if not library.full(part.name).startswith(library.sections)] == []
    assert all(f'`"{kind}"`' in getattr(tritonops, f"patch_{name}").__doc__ for kind in library.kinds)


def test_calls_are_counted(toy):
    parts = known("code.loss", int, applies=bool), known("code.helper", kind=None)
    with patch(*parts, known("code.core", kind="core", applies=bool, occasional=True)) as made:
        assert [toy.loss("1"), toy.loss(""), toy.core(0), toy.core(1), toy.helper()].count("theirs") == 2
        with pytest.warns(UserWarning, match="left a call"):
            toy.loss("x")
        compiled = torch.compile(lambda x: x + len(toy.core(1)), backend="eager", fullgraph=True)
        for _ in range(12):  # more than Dynamo would compile
            compiled(torch.zeros(()))
        kept = toy.loss
    kept("1")
    assert (made.served, made.stepped_aside) == ({"loss": 1, "core": 2}, {"loss": 2})


def test_the_report_on_missing_and_broken_libraries(tmp_path, monkeypatch, capsys):
    (tmp_path / "broken.py").write_text("import absent")
    monkeypatch.syspath_prepend(tmp_path)
    for name in "absent", "broken":
        monkeypatch.setitem(LIBRARIES, name, Library(name, (), (name,)))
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
    declare(known("code.loss"), Part("loss", "late.loss", ours, optional=True))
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
    assert toy.loss(0) == "theirs"


def test_parts_that_are_broken_or_something_else_are_skipped(toy, tmp_path):
    (tmp_path / "toy/broken.py").write_text("raise RuntimeError('built for another torch')")
    odd = (
        Part("loss", "broken.loss", ours),
        Part("loss", "code.TABLE", ours, like=ours),
        Part("loss", "code.core", ours, covers=("broken.a",)),
    )
    with pytest.warns(UserWarning, match="left these parts"), patch(known("code.loss"), *odd) as made:
        assert (made.replaced, len(made.skipped), toy.loss(0)) == (("toy.code.loss",), 3, "ours")
    assert made.skipped["toy.broken.loss"] == "it can't be imported (RuntimeError: built for another torch)"


@pytest.mark.parametrize("source", ["import absent", "raise OSError('undefined symbol')", ""])
def test_a_broken_or_old_library_is_left_alone(tmp_path, monkeypatch, capsys, source):
    (tmp_path / "aged.py").write_text(source)
    (tmp_path / "aged_patch").mkdir()
    (tmp_path / "aged_patch/_parts.py").write_text("from aged import newer")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(LIBRARIES, "aged", Library("aged", (), ("aged",), home="aged_patch"))
    with pytest.warns(UserWarning, match="of aged .*alone"), patch_library("aged") as made:
        assert (made.replaced, list(made.skipped)) == ((), ["aged.*"])
    assert main(["patches", "aged"]) == 0
    assert "can't" in capsys.readouterr().out
    sys.modules.pop("aged", None)


def test_a_library_that_is_not_installed_is_an_error(monkeypatch):
    monkeypatch.setitem(LIBRARIES, "absent", Library("absent", (), ()))
    with pytest.raises(ImportError, match="patch_absent needs absent to be installed"):
        patch_library("absent")


def test_a_device_without_kernels_is_left_to_the_library(toy):
    here, elsewhere = torch.ones(1), torch.ones(1, device="meta")
    with patch(known("code.loss")) as patched:
        assert [toy.loss(x) for x in (here, elsewhere, [here, {"boxes": elsewhere}])] == ["ours", "theirs", "theirs"]
        with tritonops.backend("reference"):
            assert toy.loss(elsewhere) == "ours"
    assert (patched.served, patched.stepped_aside) == ({"loss": 2}, {"loss": 2})
    with patch(known("code.loss", sole=True)):
        assert toy.loss(elsewhere) == "ours"


def test_we_serve_such_a_device_where_the_library_cannot(toy, monkeypatch):
    def failing(error_and_tensor):
        raise error_and_tensor[0]

    monkeypatch.setattr(toy, "loss", failing)
    elsewhere = torch.ones(1, device="meta")
    with patch(Part("loss", "code.loss", ours, wraps=True)):
        for error in NotImplementedError("no kernel"), RuntimeError("nms: implementation for device mps:0 not found"):
            assert toy.loss((error, elsewhere)) == "ours"
        with pytest.raises(RuntimeError, match="bad shape"):
            toy.loss((RuntimeError("bad shape"), elsewhere))


def test_a_part_that_is_slower_on_a_cpu_needs_a_chosen_backend_there(toy):
    with patch(known("code.loss", slower_on_cpu=lambda x: len(x) == 1)):
        assert [toy.loss(torch.ones(size)) for size in (1, 2)] == ["theirs", "ours"]
        with tritonops.backend("reference"):
            assert toy.loss(torch.ones(1)) == "ours"


def test_the_choice_by_device_is_made_inside_a_compiled_graph(toy):
    with patch(known("code.loss")):
        compiled = torch.compile(lambda x: (x + 1, toy.loss([x])), backend="eager", fullgraph=True)
        assert [compiled(torch.ones(1, device=device))[1] for device in ("cpu", "meta")] == ["ours", "theirs"]
        with tritonops.backend("reference"):
            assert compiled(torch.ones(1, device="meta"))[1] == "ours"
