"""Provides the `race` fixture and the benchmarks' options, and attaches what was measured to pytest's reports."""

import os
from collections.abc import Generator, Iterator
from typing import Any

import pytest

import tritonops
from bench import workloads
from bench.peers import CompileBudget
from bench.race import Race
from tritonops._cases import TABLE
from tritonops.diagnostics import machine

DEVICE = machine.best_device()
FUNCTIONS = {entry.name: entry.function for entry in TABLE}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--slow", action="store_true", help="on the CPU, also run the workloads marked slow_on_cpu")
    parser.addoption("--seconds", type=float, default=0.1, help="how long each contender's timed rounds go on")
    parser.addoption(
        "--compile-seconds",
        type=float,
        default=0 if DEVICE.type == "cpu" else 600,
        help="how long the whole run may spend compiling peers",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "slow_on_cpu: takes too long on a CPU, so runs there only with --slow")
    if DEVICE.type != "cpu" and os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        raise pytest.UsageError("unset TRITON_INTERPRET: the benchmarks would time Triton's interpreter")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    """Sweeps go last, so that a time limit cuts them first."""
    for item in workloads.first_of_each_pass(items):
        item.add_marker("first_pass")
    items.sort(key=lambda item: workloads.describe(item)["sweep"] is not None)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if DEVICE.type == "cpu" and item.get_closest_marker("slow_on_cpu") and not item.config.getoption("--slow"):
        pytest.skip("takes too long on a CPU: add --slow")


@pytest.fixture(scope="session")
def compile_budget(pytestconfig: pytest.Config) -> CompileBudget:
    return CompileBudget(pytestconfig.getoption("--compile-seconds"))


@pytest.fixture
def race(request: pytest.FixtureRequest, compile_budget: CompileBudget) -> Iterator[Race]:
    declared = workloads.declaration_of(request.function)
    function = FUNCTIONS[workloads.describe(request.node)["op"]] if declared else None
    with tritonops.backend("auto"):  # whatever TRITONOPS_BACKEND says: kernels on a GPU, the reference on the CPU
        yield Race(DEVICE, request.config.getoption("--seconds"), compile_budget, function)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Function) -> Generator[None, Any, Any]:
    """The recorder finds the row among the report's properties."""
    report = yield
    race = (getattr(item, "funcargs", None) or {}).get("race")
    if report.when == "call" and race and race.measured:
        report.user_properties.append(("row", {**workloads.describe(item), "passed": report.passed, **race.measured}))
    return report
