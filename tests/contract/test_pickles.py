"""Modules that users pickled with a release still load, and compute what they did then."""

import copy
import functools

import pytest
import torch

import tritonops
from tests.support.fresh_process import ROOT
from tritonops.diagnostics.agreement import assert_same

# Rows of (module, arguments, result), from `torch.save` at commit 46581c3, after each module's first call.
VERSION_1 = ROOT / "tests/formats/modules-v1.pt"
VERSION_2 = ROOT / "tests/formats/modules-v2.pt"  # the classes added since
VOXELS = ROOT / "tests/formats/modules-v2-voxels.pt"
LAST_RELEASE = ROOT / "tests/formats/modules-a23baa1.pt"  # every class, made at that commit
POOLS_3D = ROOT / "tests/formats/modules-pool3d.pt"


@functools.cache
def stored():
    return [
        row
        for path in (VERSION_1, VERSION_2, VOXELS, LAST_RELEASE, POOLS_3D)
        for row in torch.load(path, weights_only=False)
    ]


def test_every_module_class_is_stored():
    public = [getattr(package, name) for package in (tritonops, tritonops.compat.mmcv) for name in package.__all__]
    classes = {value for value in public if isinstance(value, type) and issubclass(value, torch.nn.Module)}
    assert {type(module) for module, _, _ in stored()} == classes


@pytest.mark.parametrize("row", range(39))
def test_a_stored_module_gives_its_stored_result(route, row):
    module, arguments, result = copy.deepcopy(stored()[row])
    assert_same(route(module.to(route.device), *arguments), result)
