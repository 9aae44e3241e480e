"""The benchmarks' options, and the fixtures that run a workload's contenders under pytest-benchmark."""

from typing import Any

import pytest

from tritonops._workloads.workload import Workload
from tritonops.diagnostics import machine
from tritonops.diagnostics.benchmark import timing
from tritonops.diagnostics.benchmark.workloads import CompileBudget, Trial, reason_to_skip

DEVICE = machine.best_device()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--slow", action="store_true", help="on the CPU, also run the workloads that are slow there")
    parser.addoption("--seconds", type=float, default=timing.SECONDS, help="how long each contender's rounds go on")
    parser.addoption(
        "--compile-seconds",
        type=float,
        default=0 if DEVICE.type == "cpu" else 600,
        help="how long the whole run may spend compiling peers",
    )


def pytest_itemcollected(item: pytest.Function) -> None:
    """`--benchmark-only` and `--benchmark-skip` know a benchmark by this fixture, which `repeat` asks for late."""
    if "repeat" in item.fixturenames and item.config.pluginmanager.hasplugin("benchmark"):
        item.fixturenames = [*item.fixturenames, "benchmark"]


@pytest.fixture(scope="session")
def compile_budget(pytestconfig: pytest.Config) -> CompileBudget:
    return CompileBudget(pytestconfig.getoption("--compile-seconds"))


@pytest.fixture(scope="session")
def _latest() -> dict[Workload, Trial]:
    return {}


@pytest.fixture
def trial(workload: Workload, _latest: dict[Workload, Trial], pytestconfig: pytest.Config) -> Trial:
    """A workload's contenders follow one another, and share its inputs and our answer."""
    if reason := reason_to_skip(workload, DEVICE, pytestconfig.getoption("--slow")):
        pytest.skip(reason)
    if workload not in _latest:
        _latest.clear()
        _latest[workload] = Trial(workload, DEVICE, pytestconfig.getoption("--seconds"))
    return _latest[workload]


@pytest.fixture
def extra_info() -> dict[str, Any]:
    return {}


@pytest.fixture
def repeat(request: pytest.FixtureRequest, workload: Workload, contender: str, extra_info: Any) -> timing.Repeat:
    """pytest-benchmark runs the rounds. The GPU report, which can install nothing, also works without it."""
    if not request.config.pluginmanager.hasplugin("benchmark"):
        return timing.in_a_loop

    def pedantic(one_round: timing.Call, rounds: int) -> None:
        benchmark = request.getfixturevalue("benchmark")
        benchmark.group, benchmark.extra_info = workload.title, extra_info
        benchmark.params = {"op": workload.op, "direction": workload.direction, "contender": contender}
        benchmark.pedantic(one_round, rounds=rounds)

    return pedantic
