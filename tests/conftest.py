"""Chooses where kernels run: the PTX simulator if asked, else a GPU if present, else Triton's interpreter."""

import os

import hypothesis
import pytest
import torch

from tests.support.large_memory import alone_on
from tritonops.diagnostics.interpreter import prepare_once_a_launch

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    # The route fixtures hold no state.
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--ptxsim", action="store_true", help="run compiled kernels in ptxsim")
    parser.addoption("--thorough", action="store_true", help="run the slow tests too")
    parser.addoption("--all-targets", action="store_true", help="compile for the GPUs between the others too")
    parser.addoption("--exhaustive", action="store_true", help="try every specialisation and every tuning value")


def pytest_configure(config):
    if config.getoption("--ptxsim"):
        from tools import ptxsim

        ptxsim.install(int(os.environ.get("PTXSIM_ARCH", "90")))
        if os.environ.get("PTXSIM_DEVICE") == "1":
            ptxsim.device.count_as_gpu()
    elif not (torch.cuda.is_available() or torch.xpu.is_available()):
        os.environ["TRITON_INTERPRET"] = "1"
        prepare_once_a_launch()
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)


def pytest_report_header():
    from tests.support import routes

    return f"kernels run on: {routes.RUNNER}"


def pytest_itemcollected(item):
    if "kernel" in item.fixturenames:
        item.add_marker("kernel")


def pytest_runtest_setup(item):
    from tests.support import routes

    interpreted = routes.RUNNER == "interpreter" and item.get_closest_marker("kernel")
    if interpreted and item.get_closest_marker("compiled_only"):
        pytest.skip("needs compiled kernels: ptxsim or a GPU")
    simulated = routes.RUNNER == "ptxsim" and item.get_closest_marker("kernel")
    repeated = simulated and item.get_closest_marker("repeats_a_compilation")
    if (repeated or item.get_closest_marker("exhaustive")) and not item.config.getoption("--exhaustive"):
        pytest.skip("exhaustive: `make test-exhaustive` runs it")
    slow = item.get_closest_marker("slow") and (interpreted or not item.get_closest_marker("kernel"))
    if slow and not item.config.getoption("--thorough"):
        pytest.skip("slow: `make test-thorough` runs it")


@pytest.fixture
def kernel():
    from tests.support import routes

    return routes.kernel


@pytest.fixture(params=["reference", pytest.param("kernel", marks=pytest.mark.kernel)])
def route(request):
    """Runs the test once on each route."""
    from tests.support import routes

    return getattr(routes, request.param)


@pytest.fixture(autouse=True)
def _large_memory(request, tmp_path_factory):
    """On the host, memory that is never touched costs nothing, and poison would touch it."""
    from tests.support import routes

    if routes.RUNNER == "gpu" and all(map(request.node.get_closest_marker, ("kernel", "large_memory"))):
        # The workers' temporary folders share a parent.
        with alone_on(torch.get_device_module(routes.DEVICE), tmp_path_factory.getbasetemp().parent / "gpu.lock"):
            yield
    elif (
        routes.RUNNER == "ptxsim" and "PTXSIM_POISON" in os.environ and request.node.get_closest_marker("large_memory")
    ):
        from tools.ptxsim.device import poison

        poison(None)
        yield
        poison(int(os.environ["PTXSIM_POISON"], 0))
    else:
        yield
