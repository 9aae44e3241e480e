"""Every kernel compiles for every supported GPU, with the arguments that real calls pass. No GPU is needed.

By default each kernel is compiled as it is first launched, for one GPU of each maker. `--thorough` compiles every
specialisation that the case table's samples and types lead to, for all of them.
"""

import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import tritonops.kernels
from tests import compiler, routes
from tests.table import run
from tritonops.testing.cases import TABLE
from tritonops.testing.determinism import deterministic_algorithms

QUICK = ("sm_90", "gfx942")


def kernels_in_source():
    """Every function that some launcher calls as `name[grid](...)`."""
    found = set()
    for info in pkgutil.walk_packages(tritonops.kernels.__path__, "tritonops.kernels."):
        module = importlib.import_module(info.name)
        for name in re.findall(r"\b(\w+_kernel)\[", Path(module.__file__).read_text()):
            found.add(compiler.describe(getattr(module, name)).name)
    return found


def launches_of(entry, arguments):
    with routes.recorded_launches() as launches:
        for mode in entry.deterministic_modes:
            with deterministic_algorithms(mode):
                run(routes.kernel, entry, arguments, launches=False)
    return compiler.described(launches)


@pytest.fixture(scope="module")
def launches(request):
    entries = [entry for entry in TABLE if entry.has_kernel]
    if request.config.getoption("--thorough"):
        calls = [(e, sample.make()) for e in entries for sample in e.samples]
        calls += [(e, e.cast(e.samples[0].make(), dtype)) for e in entries for dtype in e.dtypes]
        return [launch for call in calls for launch in launches_of(*call)]
    first = {}
    for entry in entries:
        for sample in entry.samples:
            if sample is entry.samples[0] or sample.own_kernels:
                for launch in launches_of(entry, sample.make()):
                    first.setdefault(launch[0], launch)
    return list(first.values())


@pytest.mark.targets
@pytest.mark.parametrize(
    "target", [t if t in QUICK else pytest.param(t, marks=pytest.mark.slow) for t in compiler.TARGETS]
)
def test_every_kernel_compiles(launches, target):
    assert set(compiler.compile_for(target, launches)) == kernels_in_source()
