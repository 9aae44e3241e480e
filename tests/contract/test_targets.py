"""Every kernel compiles for every supported GPU, with the arguments that real calls pass. No GPU is needed.

Each kernel is compiled as it is first launched, and with `--exhaustive` in every other specialisation that the case
table leads to. The targets that lie between others are left to `--all-targets`.
"""

import dataclasses
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch
import triton
from packaging.version import Version
from torch.utils._pytree import tree_map_only

import tritonops.kernels
from tests.support import compiler, routes
from tests.support.table import run
from tritonops._cases import TABLE
from tritonops.diagnostics.determinism import deterministic_algorithms
from tritonops.kernels.common.launch import KERNELS, Pointer

BETWEEN_OTHERS = ("sm_80", "sm_100", "gfx90a", "gfx1030")


def all_kernels():
    for info in pkgutil.walk_packages(tritonops.kernels.__path__, "tritonops.kernels."):
        importlib.import_module(info.name)
    return {name for name in KERNELS if name.startswith("tritonops.")}


def far(stand_ins):
    return tree_map_only(Pointer, lambda pointer: dataclasses.replace(pointer, far=True), stand_ins)


def launches_of(entry, sample, dtype=None):
    arguments = sample.make() if dtype is None else entry.cast(sample.make(), dtype)
    # Only a launcher that reads something back needs its kernels to run.
    with routes.recorded_launches(run=entry.syncs > 0) as launches:
        for mode in entry.deterministic_modes:
            with deterministic_algorithms(mode):
                run(routes.kernel, entry, arguments, launches=False)
    return compiler.described(launches)


@pytest.fixture(scope="module")
def launches(request):
    """Each kernel's first launch, and all its others."""
    exhaustive = request.config.getoption("--exhaustive")
    rows = [(e, s) for e in TABLE for s in e.samples if e.has_kernel and not (s.large and e.syncs)]
    calls = [(e, s) for e, s in rows if s is e.samples[0] or s.own_kernels]
    if exhaustive:
        calls = rows + [(entry, sample, dtype) for entry, sample in calls for dtype in entry.dtypes]
    distinct, first = dict.fromkeys(launch for call in calls for launch in launches_of(*call)), {}
    for launch in distinct:
        first.setdefault(launch.kernel, launch)
    return list(first.values()), [launch for launch in distinct if exhaustive and launch is not first[launch.kernel]]


@pytest.mark.slow
@pytest.mark.targets
@pytest.mark.parametrize("target", compiler.TARGETS)
def test_every_kernel_compiles(request, target):
    if target in BETWEEN_OTHERS and not request.config.getoption("--all-targets"):
        pytest.skip("`make test-targets` compiles for it")
    first, others = request.getfixturevalue("launches")
    if target in ("gfx90a", "gfx1100"):  # so that AMD's variants for tensors of 2 GiB or more are compiled too
        first = [launch._replace(stand_ins=far(launch.stand_ins)) for launch in first]
    if target == "gfx1030" and Version(triton.__version__).release >= (3, 9):
        # It compiles nothing for this GPU, so `make test-targets` runs this case on Triton 3.8 too.
        with pytest.raises(
            AssertionError, match=r"can't compile \S+ for gfx1030: .* install a torch whose Triton does"
        ):
            compiler.compile_for(target, first)
    else:
        assert set(compiler.compile_for(target, first + others)) == all_kernels()


def test_kernels_are_launched_only_through_the_launch_layer():
    sources = Path(tritonops.kernels.__path__[0]).rglob("*.py")
    assert [path.name for path in sources if re.search(r"_kernel\[|triton\.jit\(\w*=", path.read_text())] == []


@pytest.mark.slow
@pytest.mark.targets
def test_a_pyramid_with_one_level_past_two_gibibytes():
    """AMD reaches smaller tensors by other instructions, and Triton 3.6 can't select between the two kinds."""
    sizes = [(32, 256, 200, 336), (32, 256, 100, 168)]
    levels = [torch.empty(size, requires_grad=True) for size in sizes]  # never touched, so they take no memory
    with tritonops.backend("triton"), routes.recorded_launches(run=False) as seen:
        pooled = tritonops.multiscale_roi_align(levels, torch.zeros(3, 5), 7, [1 / 4, 1 / 8], 2)
        torch.autograd.grad(pooled, levels, pooled)
    launches = compiler.described(seen)
    assert sum("far=True" in repr(launch) for launch in launches) == 2
    assert len(compiler.compile_for("gfx942", launches)) == 3
