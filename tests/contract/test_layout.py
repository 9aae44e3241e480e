"""An operator's four parts are where the tree says, and take the same parameters."""

import importlib
import inspect

import pytest

from tests.support.fresh_process import ROOT, run_python
from tritonops._core import onnx
from tritonops._core.wrapper import OPERATORS

OURS = [operator for operator in OPERATORS.values() if operator.declaration.__module__.startswith("tritonops.")]
operators = pytest.mark.parametrize("operator", OURS, ids=lambda operator: operator.name)


def positional(function):
    """A launcher may have keyword-only options for the other launchers that call it."""
    return tuple(name for name, p in inspect.signature(function).parameters.items() if p.kind != p.KEYWORD_ONLY)


@operators
def test_declaration_launcher_and_reference_take_the_same_parameters(operator):
    modules = (
        importlib.import_module(f"{root}.{operator.family}") for root in ("tritonops.kernels", "tritonops_reference")
    )
    assert [positional(getattr(module, operator.name)) for module in modules] == [operator.parameters] * 2


@pytest.mark.parametrize("form", onnx._FORMS, ids=lambda form: form.__name__)
def test_an_onnx_form_takes_its_operators_parameters(form):
    assert positional(form) == OPERATORS[form.__name__].parameters


@operators
def test_a_family_has_one_file_name(operator):
    domain, family = operator.family.split(".")
    assert operator.declaration.__module__ == f"tritonops.ops.{family}"
    assert (ROOT / "tritonops/_cases" / domain / f"{family}.py").is_file()


def test_importing_loads_neither_triton_nor_the_cases_nor_the_diagnostics():
    heavy = ("triton.", "tritonops.kernels", "tritonops._cases", "tritonops.diagnostics", "torchvision", "tqdm")
    program = (
        "import sys, torch; before = set(sys.modules); import tritonops\n"
        f"print([name for name in set(sys.modules) - before if name.startswith({heavy})])\n"
        "from tritonops import *\n"
        "print(verify.__name__, 'compare' in dir(tritonops), hasattr(tritonops, 'verfy'))"
    )
    done = run_python("-c", program)
    assert done.stdout == "[]\nverify True False\n", done.stderr
