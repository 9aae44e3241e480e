"""Bad arguments get an error that names them."""

import inspect

import pytest
import torch

import tritonops
from tests.support.table import entries
from tritonops._cases import TABLE
from tritonops._core.tensors import map_tensors, tensors_in


@pytest.mark.parametrize(
    ("entry", "bad"), [pytest.param(e, b, id=f"{e.name}-{b.argument}") for e in TABLE for b in e.bad_calls]
)
def test_bad_argument_is_named(entry, bad):
    with pytest.raises(bad.error, match=rf"\b{bad.argument}\b"):
        entry.function(**entry.samples[0].make() | {bad.argument: bad.value})


@entries()
def test_text_is_no_flag(entry):
    """Else "False" would count as true."""
    for name, parameter in inspect.signature(entry.function).parameters.items():
        if parameter.annotation is bool:
            with pytest.raises((TypeError, NotImplementedError), match=rf"\b{name}\b"):
                entry.function(**entry.samples[0].make() | {name: "False"})


def tensor_arguments(entry):
    return [name for name, value in entry.samples[0].make().items() if tensors_in(value)]


@entries()
@pytest.mark.parametrize("spoil", [lambda t: t.to(torch.complex64), lambda t: t.to_sparse(), lambda t: "text"])
def test_tensor_of_a_wrong_type_is_named(entry, spoil):
    for name in tensor_arguments(entry):
        arguments = entry.samples[0].make()
        with pytest.raises(TypeError, match=rf"\b{name}\b"):
            entry.function(**arguments | {name: map_tensors(spoil, arguments[name])})


@entries(lambda entry: len(tensor_arguments(entry)) > 1)
def test_tensor_on_another_device_is_named(entry):
    for name in tensor_arguments(entry):
        arguments = entry.samples[0].make()
        with pytest.raises(ValueError, match=rf"\b{name}\b"):
            entry.function(**arguments | {name: map_tensors(lambda t: t.to("meta"), arguments[name])})


def test_every_public_function_has_an_entry():
    covered = {entry.function for entry in TABLE}
    switches = {tritonops.backend, tritonops.compare, tritonops.compare_cases, tritonops.verify}
    switches |= {tritonops.benchmark, tritonops.patch_extensions, tritonops.patch_mmcv, tritonops.patch_rfdetr}
    switches |= {tritonops.patch_torchvision, tritonops.patch_transformers, tritonops.patch_ultralytics}
    modules = [tritonops, *(getattr(tritonops.compat, name) for name in tritonops.compat.__all__)]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    assert {function for function in public if inspect.isfunction(function)} - covered == switches
