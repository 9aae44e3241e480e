"""An operator's parts are where the tree says, and take the same parameters."""

import importlib
import inspect

import pytest

import tritonops
from tests.support.fresh_process import ROOT, run_python
from tritonops._cases import FAMILIES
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


@pytest.mark.parametrize("operator", [one for one in OURS if one.onnx], ids=lambda operator: operator.name)
def test_an_onnx_form_takes_its_operators_parameters(operator):
    assert (operator.onnx.__name__, positional(operator.onnx)) == (operator.name, operator.parameters)


@operators
def test_a_declaration_states_its_shapes_and_its_kind(operator):
    assert len(operator.shapes.split(", ")) == sum("Tensor" in kind for kind in operator.types)
    assert (operator.kind == "backward") == operator.parameters[0].endswith("grad")
    assert (operator.kind == "roi") == (operator.family.startswith("roi.") and operator.kind != "backward")


@operators
def test_an_operator_is_declared_in_its_familys_file(operator):
    assert operator.family in FAMILIES
    assert operator.declaration.__module__ == f"tritonops.ops.{operator.family.partition('.')[2]}"


def test_the_files_of_ops_are_the_families():
    files = {path.stem for path in (ROOT / "tritonops/ops").glob("[a-z]*.py")}
    assert files == {family.partition(".")[2] for family in FAMILIES}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_functions_are_in_its_file_of_ops(family):
    """Only another library's spelling of one of them is elsewhere, in `compat`."""
    own = [entry.function for entry in FAMILIES[family] if not entry.function.__module__.startswith("tritonops.compat")]
    assert {function.__module__ for function in own} == {f"tritonops.ops.{family.partition('.')[2]}"}
    assert all(function.__doc__ for function in own)
    assert (ROOT / "tritonops/_workloads" / f"{family.replace('.', '/')}.py").is_file()


def test_what_only_mmcv_has_is_the_same_function_at_the_top():
    mmcv = tritonops.compat.mmcv
    functions = {name for name in mmcv.__all__ if inspect.isfunction(getattr(mmcv, name))}
    spellings = {name for name in functions if getattr(tritonops, name, None) is not getattr(mmcv, name)}
    assert spellings - set(tritonops.__all__) == {"bbox_overlaps", "modulated_deform_conv2d"}
    assert tritonops.ball_query is mmcv.ball_query


def test_importing_loads_neither_triton_nor_the_cases_nor_the_diagnostics():
    heavy = ("triton.", "tritonops.kernels.common", "tritonops._cases", "tritonops.diagnostics", "torchvision", "tqdm")
    program = (
        "import sys, torch; before = set(sys.modules); import tritonops\n"
        f"print([name for name in set(sys.modules) - before if name.startswith({heavy})])\n"
        "from tritonops import *\n"
        "print(verify.__name__, 'compare' in dir(tritonops), hasattr(tritonops, 'verfy'))"
    )
    done = run_python("-c", program)
    assert done.stdout == "[]\nverify True False\n", done.stderr
