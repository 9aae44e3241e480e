"""Times one of our functions and its peers on one workload, and checks that they give the same answer."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
import torch._functorch.config

from bench import measure
from bench.anonymous import anonymous
from bench.measure import Call
from bench.peers import CompileBudget
from bench.results import Peer
from tritonops._cases.inputs import generator
from tritonops._core.tensors import map_tensors, tensors_in
from tritonops.diagnostics.agreement import assert_same

NOTE_CHARACTERS = 300

Function = Callable[..., Any]


@dataclass
class Race:
    device: torch.device
    seconds: float  # of timed rounds, for each contender
    compile_budget: CompileBudget
    must_call: Function | None = None
    measured: dict[str, Any] = field(default_factory=dict)  # filled in step by step, so that a failure keeps its part

    def __call__(
        self,
        ours: Function,
        peer: Function | Mapping[str, Function] | None,
        *args: Any,
        wrt: Sequence[int] = (),
        agree: Callable[[Any, Any], None] = assert_same,
        cpu_bound: float | None = None,
        peer_name: str = "torchvision",
        compiled: bool = False,
        judge_in_float64: bool = False,
    ) -> None:
        """Times `ours(*args)` and `peer(*args)`, with the tensors in `args` moved to the device.

        Args:
            peer: A function, several by name, or None if no library offers one.
            wrt: Positions in `args`. If given, only the backward pass to them is timed, and gradients are compared.
            agree: Takes our result and a peer's, and raises AssertionError if they differ.
            cpu_bound: On the CPU, fail if we take more than this multiple of the first peer's processor time.
            peer_name: The name of a single `peer`.
            compiled: Whether the first peer also runs under `torch.compile`.
            judge_in_float64: For a peer whose own float32 misses our tolerance: an untimed float64 run of it judges us.
        """
        assert not self.measured, "a benchmark makes one race: parametrize it instead"
        peers = dict(peer) if isinstance(peer, Mapping) else {peer_name: peer} if peer else {}
        args = map_tensors(lambda tensor: tensor.to(self.device), args)
        prepare = functools.partial(prepared, args=args, wrt=wrt)
        our_call, answer = self._run_ours(ours, prepare)
        self.measured.update(
            direction="backward" if wrt else "forward",
            ours=measure.cost(our_call, self.device, self.seconds),
            launches=None if self.device.type == "cpu" else measure.launches(our_call),
            cpu_bound=None,
            peers=[],
        )
        check = functools.partial(agree, answer)
        for index, (name, function) in enumerate(peers.items()):
            judge = functools.partial(_in_float64, function, args, wrt) if judge_in_float64 else None
            peer_call = self._run_eager(name, functools.partial(prepare, function), check, judge)
            if index == 0 and peer_call and compiled:
                self._run_compiled(f"{name}, compiled", function, prepare, check)
            if index == 0 and peer_call and cpu_bound is not None and self.device.type == "cpu":
                ratio = measure.processor_time_ratio(our_call, peer_call, cpu_bound)
                self.measured["cpu_bound"] = {"peer": name, "ratio": ratio, "bound": cpu_bound}
                assert ratio <= cpu_bound, f"took {ratio:.2f}x {name}'s processor time; the bound is {cpu_bound}x"

    def _run_ours(self, ours: Function, prepare: Callable[[Function], Call]) -> tuple[Call, Any]:
        """The first call, which compiles the kernels and shows that the benchmark measures what it says."""
        with _requiring(self.must_call) if self.must_call else contextlib.nullcontext():
            call = prepare(ours)
            return call, call()

    def _run_eager(
        self, name: str, prepare: Callable[[], Call], check: Callable[[Any], None], judge: Call | None
    ) -> Call | None:
        """A peer that can't run here is only reported. One that runs judges our answer."""
        try:
            call = prepare()
            answer = call()
            answer = judge() if judge else answer
        except (ImportError, NotImplementedError, torch.OutOfMemoryError) as error:
            self._report(name, "not installed" if isinstance(error, ImportError) else "failed", error)
            return None
        self._time_if_agrees(name, call, functools.partial(check, answer), fatal=True)
        return call

    def _run_compiled(
        self, name: str, function: Function, prepare: Callable[[Function], Call], check: Callable[[Any], None]
    ) -> None:
        if self.compile_budget.seconds <= 0:
            self._report(name, "skipped", "no time for compiling: see --compile-seconds")
            return
        # Donated buffers would forbid a second pass through the retained graph.
        with torch._functorch.config.patch(donated_buffer=False):
            try:
                with self.compile_budget.charged():
                    torch.compiler.reset()  # past its limit of recompilations, torch silently runs a function eagerly
                    call = prepare(torch.compile(function, dynamic=False))
                    answer = call()
            except Exception as error:  # the compiler's errors have no common type
                self._report(name, "failed", error)
                return
            self._time_if_agrees(name, call, functools.partial(check, answer), fatal=False)

    def _time_if_agrees(self, name: str, call: Call, check: Callable[[], None], fatal: bool) -> None:
        try:
            check()
        except AssertionError as error:
            self._report(name, "disagrees", error)
            if fatal:
                raise
            return
        cost = measure.cost(call, self.device, self.seconds)
        self.measured["peers"].append(Peer(name=name, status="agrees", note=None, cost=cost))

    def _report(self, name: str, status: str, reason: BaseException | str) -> None:
        note = anonymous(" ".join(str(reason).split()))[:NOTE_CHARACTERS] or type(reason).__name__
        self.measured["peers"].append(Peer(name=name, status=status, note=note, cost=None))


@contextlib.contextmanager
def _requiring(function: Function) -> Iterator[None]:
    """Fails unless `function` is called inside, under whatever name."""
    code = inspect.unwrap(function).__code__

    def watch(frame: FrameType, _event: str, _argument: Any) -> None:
        if frame.f_code is code:
            sys.setprofile(None)  # watching would slow Triton's compiler

    sys.setprofile(watch)
    try:
        yield
        assert sys.getprofile() is not watch, f"the benchmark never called {function.__name__}"
    finally:
        sys.setprofile(None)


def _in_float64(function: Function, args: tuple[Any, ...], wrt: Sequence[int]) -> Any:
    return prepared(function, map_tensors(lambda t: t.double() if t.is_floating_point() else t, args), wrt)()


def prepared(function: Function, args: tuple[Any, ...], wrt: Sequence[int]) -> Call:
    """The call to time: the forward pass, or with `wrt` the backward pass of a forward pass made here."""
    if not wrt:
        return functools.partial(function, *args)
    tracked = list(args)
    for position in wrt:
        tracked[position] = map_tensors(lambda tensor: tensor.detach().requires_grad_(), args[position])
    outputs = [output for output in tensors_in(function(*tracked)) if output.requires_grad]
    upstream = [torch.rand(output.shape, generator=generator()).to(output) for output in outputs]
    leaves = tensors_in([tracked[position] for position in wrt])
    return functools.partial(torch.autograd.grad, outputs, leaves, upstream, retain_graph=True)
