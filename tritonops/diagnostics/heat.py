"""Runs one pass of a workload: ours and then its peers, each of which must agree with us before it is timed."""

import contextlib
import functools
import importlib.util
import inspect
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypedDict

import torch
from torch import nn

import tritonops
from tritonops._cases import TABLE
from tritonops._cases.evaluation import leaf
from tritonops._core.tensors import map_tensors, tensors_in
from tritonops._core.torch_private import keeping_compiled_graphs
from tritonops._core.wrapper import Operator
from tritonops._workloads.workload import Function, Workload
from tritonops.diagnostics import timing
from tritonops.diagnostics.agreement import assert_same
from tritonops.diagnostics.anonymous import anonymous
from tritonops.diagnostics.timing import Call, Cost, Repeat

FORMAT, VERSION = "tritonops-benchmarks", 1
OURS, COMPILED = "ours", ", compiled"
NOTE_CHARACTERS = 300


class Peer(TypedDict):
    name: str
    status: str
    note: str | None
    cost: Cost | None  # only of a peer that agrees


class Sweep(TypedDict):
    unit: str
    size: int


class CpuBound(TypedDict):
    peer: str
    ratio: float
    bound: float


class Row(TypedDict):
    op: str
    model: str | None
    size: str
    direction: str
    sweep: Sweep | None
    passed: bool
    ours: Cost
    launches: int | None
    peers: list[Peer]
    cpu_bound: CpuBound | None


@dataclass
class CompileBudget:
    """The seconds that a whole run may still spend in `torch.compile`. A compilation that has begun is finished."""

    seconds: float


def peers_of(workload: Workload) -> list[str]:
    return [workload.peer, *[workload.peer + COMPILED] * workload.compiled] if workload.peer else []


def reason_to_skip(workload: Workload, device: torch.device, slow: bool) -> str | None:
    if workload.needs and not importlib.util.find_spec(workload.needs):
        return f"{workload.needs} isn't installed"
    return "takes too long on a CPU: add --slow" if workload.slow and device.type == "cpu" and not slow else None


class Heat:
    """Making one runs ours once, which compiles the kernels and shows that the workload measures what it says."""

    def __init__(self, workload: Workload, device: torch.device, seconds: float = timing.SECONDS) -> None:
        self.workload, self.device, self.seconds = workload, device, seconds
        self.cost: Cost | None = None
        self.peers: list[Peer] = []
        self.cpu_bound: CpuBound | None = None
        self.passed = True
        with tritonops.backend("auto"):
            self.race = workload.make()
        self.args = [
            arg.to(device) if isinstance(arg, nn.Module) else map_tensors(lambda tensor: tensor.to(device), arg)
            for arg in self.race.args
        ]
        function = next((entry.function for entry in TABLE if entry.name == workload.op), None)
        with self.as_ours(), timing.refusing_the_interpreter(), _requiring(function or Operator.run):
            self.call = self.prepared(self.race.ours)
            self.answer = self.call()

    @contextlib.contextmanager
    def as_ours(self) -> Iterator[None]:
        """Whatever TRITONOPS_BACKEND says: kernels on a GPU, the reference on the CPU."""
        with tritonops.backend("auto"), self.race.patch():
            yield

    def prepared(self, function: Any, args: Sequence[Any] | None = None) -> Call:
        """The call to time: the forward pass, or the backward pass of a forward pass made here."""
        args, wrt = args or self.args, self.workload.wrt
        if not wrt:
            return functools.partial(function, *args)
        args = [map_tensors(leaf, arg) if position in wrt else arg for position, arg in enumerate(args)]
        outputs = [output for output in tensors_in(function(*args)) if output.requires_grad]
        return timing.backward_pass(outputs, tensors_in([args[position] for position in wrt]))

    def time_ours(self, repeat: Repeat = timing.in_a_loop) -> Cost:
        with self.as_ours():
            self.cost = timing.cost(self.call, self.device, self.seconds, repeat)
        return self.cost

    def time_peer(self, name: str, budget: CompileBudget, repeat: Repeat = timing.in_a_loop) -> Peer:
        """Only an eager peer that disagrees fails the heat: the compiler may reorder arithmetic."""
        compiled = name.endswith(COMPILED)
        if compiled and budget.seconds <= 0:
            return self._without_cost(name, "skipped", "no time for compiling: see --compile-seconds")
        # The compiler's errors have no common type.
        excused = Exception if compiled else (ImportError, NotImplementedError, torch.OutOfMemoryError)
        with keeping_compiled_graphs():
            try:
                call, answer = self._run_compiled(budget) if compiled else self._run(self.race.peer)
                if self.race.judge_in_float64:
                    wide = map_tensors(lambda t: t.double() if t.is_floating_point() else t, self.args)
                    answer = self.prepared(self.race.peer, wide)()
            except excused as error:
                return self._without_cost(name, "not installed" if isinstance(error, ImportError) else "failed", error)
            try:
                (self.race.agree or assert_same)(self.answer, answer)
            except AssertionError as error:
                self.passed &= compiled
                return self._without_cost(name, "disagrees", error)
            cost = timing.cost(call, self.device, self.seconds, repeat)
        self.peers.append(Peer(name=name, status="agrees", note=None, cost=cost))
        return self.peers[-1]

    def row(self) -> Row:
        """What has been measured so far, once ours has been timed."""
        assert self.cost
        workload, sweep = self.workload, self.workload.sweep
        return Row(
            op=workload.op,
            model=workload.model,
            size=workload.size,
            direction=workload.direction,
            sweep=Sweep(unit=sweep[0], size=sweep[1]) if sweep else None,
            passed=self.passed,
            ours=self.cost,
            launches=self.cost["launches"],
            peers=list(self.peers),
            cpu_bound=self.cpu_bound,
        )

    def _run(self, function: Any) -> tuple[Call, Any]:
        call = self.prepared(function)
        return call, call()

    def _run_compiled(self, budget: CompileBudget) -> tuple[Call, Any]:
        start = time.monotonic()
        try:
            torch.compiler.reset()  # past its limit of recompilations, torch silently runs a function eagerly
            return self._run(torch.compile(self.race.peer, dynamic=False))
        finally:
            budget.seconds -= time.monotonic() - start

    def _without_cost(self, name: str, status: str, reason: BaseException | str) -> Peer:
        self.peers.append(Peer(name=name, status=status, note=note_of(reason), cost=None))
        return self.peers[-1]


def note_of(reason: BaseException | str) -> str:
    return anonymous(" ".join(str(reason).split()))[:NOTE_CHARACTERS] or type(reason).__name__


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
        if sys.getprofile() is watch:
            raise AssertionError(f"the workload never called {function.__qualname__}")
    finally:
        sys.setprofile(None)
