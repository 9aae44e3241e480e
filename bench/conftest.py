"""Provides the `race` fixture, and adds the device, the versions and the ratios to pytest-benchmark's output."""

import os
from collections.abc import Generator, Iterator
from typing import Any

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

import tritonops
from bench import ratios
from bench.race import SIDES, Race
from tritonops.testing import machine

DEVICE = machine.best_device()
STATISTICS = ("min", "q1", "median", "q3", "max", "mean", "stddev")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--slow", action="store_true", help="on the CPU, also run the workloads marked slow_on_cpu")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "slow_on_cpu: takes minutes on a CPU, so runs there only with --slow")
    if DEVICE.type != "cpu" and os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        raise pytest.UsageError("unset TRITON_INTERPRET: the benchmarks would time Triton's interpreter")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if DEVICE.type == "cpu" and item.get_closest_marker("slow_on_cpu") and not item.config.getoption("--slow"):
        pytest.skip("takes minutes on a CPU: add --slow")


@pytest.hookimpl(trylast=True)  # so that the side varies fastest, and a workload's two runs are adjacent
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "side" in metafunc.fixturenames:
        metafunc.parametrize("side", SIDES)


@pytest.fixture
def race(request: pytest.FixtureRequest, benchmark: BenchmarkFixture, side: str) -> Iterator[Race]:
    parameters = request.node.callspec.id.split("-")[:-1]
    benchmark.group = " ".join([request.node.originalname.removeprefix("test_"), *parameters])
    with tritonops.backend("auto"):  # whatever TRITONOPS_BACKEND says: kernels on a GPU, the reference on the CPU
        yield Race(benchmark, side, DEVICE)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    """Attaches the timing to the test's report, where the summary and the GPU report's recorder find it."""
    report = yield
    race = getattr(item, "funcargs", {}).get("race")
    if report.when == "call" and race and race.benchmark.stats:
        benchmark, stats = race.benchmark, race.benchmark.stats
        report.timing = {
            "workload": benchmark.group,
            **benchmark.extra_info,
            "passed": report.passed,
            "rounds": stats["rounds"],
            "seconds": {name: stats[name] for name in STATISTICS},
        }
    return report


def pytest_benchmark_update_machine_info(machine_info: dict[str, Any]) -> None:
    machine_info.update(machine.describe(DEVICE))


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    timed = sorted((report for report in reports if hasattr(report, "timing")), key=lambda report: report.start)
    if timed:
        route = "the reference" if DEVICE.type == "cpu" else "the kernels"
        terminalreporter.section(f"{route} on {machine.device_name(DEVICE)}")
        terminalreporter.line("\n".join(ratios.table(ratios.pair_up(report.timing for report in timed))))
