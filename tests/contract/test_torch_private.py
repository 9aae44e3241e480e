"""Without any one of torch's private names, tritonops imports and gives the same results."""

import ast
import json
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch

import tritonops
from tests.support import torchscript
from tests.support.fresh_process import run_python
from tritonops._core import torch_private


@pytest.mark.skipif(torch.__version__ >= "2.17", reason="a later torch may make us slower")
def test_the_supported_torches_have_them_all():
    assert torch_private.missing == []


def missing_without(*arguments):
    done = run_python("-m", "tests.support.without_names", *arguments)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_results_are_right_without_all():
    assert missing_without("--together", *torch_private.NAMES) == {"all": torch_private.NAMES}


@pytest.mark.slow
def test_results_are_right_without_each():
    assert missing_without(*torch_private.NAMES) == {name: [name] for name in torch_private.NAMES}


def test_a_name_that_behaves_otherwise_counts_as_missing(monkeypatch):
    monkeypatch.setattr(torch_private, "NAMES", [])
    monkeypatch.setattr(torch_private, "missing", [])
    for changed in (lambda device: 0), (lambda: "no"):
        monkeypatch.setattr(torch._C, "_asked_by_a_test", changed, raising=False)
        assert torch_private._question("torch._C:_asked_by_a_test", bool) is bool
    assert len(torch_private.missing) == 2


def loaded_without(monkeypatch, owner, name):
    with monkeypatch.context() as patch:
        patch.delattr(owner, name)
        return types.SimpleNamespace(**runpy.run_path(torch_private.__file__))


@pytest.mark.parametrize("name", ["_get_tracing_state", "_set_tracing_state"])
def test_a_trace_goes_on_after_a_block_that_cant_be_hidden(monkeypatch, name):
    hidden = loaded_without(monkeypatch, torch._C, name).outside_jit_trace

    def doubled(x):
        with hidden():
            pass
        return 2 * x

    assert torchscript.trace(doubled, torch.ones(1))(torch.full((1,), 3.0)).item() == 6


def test_torch_may_drop_the_rest_of_torchscript(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.jit", None)
    monkeypatch.delattr(torch._C, "_is_tracing")
    assert not loaded_without(monkeypatch, torch, "jit").in_jit_trace()


@pytest.mark.parametrize("name", ["_forward_hooks", "_forward_pre_hooks"])
def test_a_module_whose_hooks_are_hidden_may_have_some(name):
    module = torch.nn.Identity()
    assert not torch_private.has_hooks(module)
    delattr(module, name)
    assert torch_private.has_hooks(module)


def test_graphs_are_timed_without_the_setting_that_keeps_them(monkeypatch):
    from torch._functorch import config

    with torch_private.keeping_compiled_graphs():
        assert not config.donated_buffer
    monkeypatch.setattr(torch_private.pkgutil, "resolve_name", lambda name: torch.nothing)
    with torch_private.keeping_compiled_graphs():
        assert config.donated_buffer


ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_schema", "_base", "_version", "_backward_cls", "_modules")


def dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_private(name):
    first, *rest = name.split(".")
    hidden = any(part.startswith("_") and not part.endswith("__") for part in rest)
    of_torch = first in ("torch", "forward_ad", "nn", "Tensor") and "(" not in name
    return hidden and (of_torch or rest[-1] in ATTRIBUTES)


def test_no_other_file_names_one():
    found = {
        path.name
        for path in Path(tritonops.__path__[0]).rglob("*.py")
        if any(map(is_private, dotted_names(ast.parse(path.read_text(encoding="utf-8")))))
    }
    assert found == {"torch_private.py"}
