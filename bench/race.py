"""Times one of our functions or its peer on one workload, and checks that they give the same answer."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pytest_benchmark.fixture import BenchmarkFixture

from tritonops.testing.agreement import assert_same
from tritonops.testing.inputs import generator
from tritonops.testing.table import map_tensors, tensors_in

SIDES = ("ours", "peer")
WARM_UP_SECONDS = 0.1
BOUND_ROUNDS = 5
MIN_BOUND_SECONDS = 0.05

Function = Callable[..., Any]
Call = Callable[[], Any]


@dataclass(frozen=True)
class Race:
    """A benchmark runs once for each side. Our side's run also does the checking."""

    benchmark: BenchmarkFixture
    side: str
    device: torch.device

    def __call__(
        self,
        ours: Function,
        peer: Function,
        *args: Any,
        wrt: Sequence[int] = (),
        agree: Callable[[Any, Any], None] = assert_same,
        cpu_bound: float | None = None,
        peer_name: str = "torchvision",
    ) -> None:
        """Times `ours(*args)` or `peer(*args)`, with the tensors in `args` moved to the device.

        Args:
            wrt: Positions in `args`. If given, only the backward pass to them is timed, and gradients are compared.
            agree: Takes our result and the peer's, and raises if they differ.
            cpu_bound: On the CPU, fail if we take more than this multiple of the peer's processor time.
            peer_name: The library that `peer` stands for.
        """
        args = map_tensors(lambda tensor: tensor.to(self.device), args)
        if self.side == "peer":
            self._time(_prepared(peer, args, wrt), peer_name)
            return
        our_call = _prepared(ours, args, wrt)
        self._time(our_call, "tritonops")
        peer_call = _prepared(peer, args, wrt)
        agree(our_call(), peer_call())
        if cpu_bound is not None and self.device.type == "cpu":
            ratio = _processor_time_ratio(our_call, peer_call)
            self.benchmark.extra_info.update(cpu_bound=cpu_bound, cpu_ratio=ratio)
            assert ratio <= cpu_bound, f"took {ratio:.2f}x {peer_name}'s processor time; the bound is {cpu_bound}x"

    def _time(self, call: Call, library: str) -> None:
        synchronize = torch.get_device_module(self.device).synchronize

        def call_and_wait() -> None:
            call()
            synchronize()

        call_and_wait()  # compiles
        warm_at = time.perf_counter() + WARM_UP_SECONDS
        while self.device.type != "cpu" and time.perf_counter() < warm_at:  # an idle GPU has lowered its clocks
            call_and_wait()
        self.benchmark.extra_info.update(side=self.side, library=library, device=self.device.type)
        self.benchmark(call_and_wait)


def _prepared(function: Function, args: tuple[Any, ...], wrt: Sequence[int]) -> Call:
    """The call to time: the forward pass, or with `wrt` the backward pass of a forward pass made here."""
    if not wrt:
        return functools.partial(function, *args)
    tracked = list(args)
    for position in wrt:
        tracked[position] = map_tensors(lambda tensor: tensor.detach().requires_grad_(), args[position])
    output = function(*tracked)
    upstream = torch.rand(output.shape, generator=generator()).to(output)
    leaves = tensors_in([tracked[position] for position in wrt])
    return functools.partial(torch.autograd.grad, output, leaves, upstream, retain_graph=True)


def _processor_time_ratio(ours: Call, peer: Call) -> float:
    """Best of alternating calls on one thread, so that neither other programs nor the core count decide it."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        our_times, peer_times = zip(
            *[(_processor_time(ours), _processor_time(peer)) for _ in range(BOUND_ROUNDS)], strict=True
        )
    finally:
        torch.set_num_threads(threads)
    return min(our_times) / min(peer_times)


def _processor_time(call: Call) -> float:
    """Of one call. A short one is repeated, since some systems count processor time in ticks of 10 ms."""
    start, calls = time.thread_time(), 0
    while (elapsed := time.thread_time() - start) < MIN_BOUND_SECONDS:
        call()
        calls += 1
    return elapsed / calls
