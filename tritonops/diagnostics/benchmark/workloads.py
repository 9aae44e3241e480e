"""Runs one pass of a workload on the engine: ours and then its peers, which are timed only if they agree with us."""

import contextlib
import importlib.util
import inspect
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn

import tritonops
from tritonops._cases import TABLE
from tritonops._core.tensors import map_tensors
from tritonops._core.wrapper import Operator
from tritonops._workloads.workload import Function, Race, Workload
from tritonops.diagnostics.agreement import assert_same
from tritonops.diagnostics.benchmark import timing
from tritonops.diagnostics.benchmark.anonymous import anonymous
from tritonops.diagnostics.benchmark.engine import Engine, one_round
from tritonops.diagnostics.benchmark.results import CpuBound, Peer, Row, Sweep
from tritonops.diagnostics.benchmark.timing import Call, Cost, Repeat
from tritonops.diagnostics.compare import runs
from tritonops.diagnostics.compare.runs import Arguments, Run

OURS, COMPILED = "ours", ", compiled"
NOTE_CHARACTERS = 300


@dataclass
class CompileBudget:
    """The seconds that a whole run may still spend on peers under `torch.compile`. One that has begun is finished."""

    seconds: float


def peers_of(workload: Workload) -> list[str]:
    return [workload.peer, *[workload.peer + COMPILED] * workload.compiled] if workload.peer else []


def reason_to_skip(workload: Workload, device: torch.device, slow: bool) -> str | None:
    if workload.needs and not importlib.util.find_spec(workload.needs):
        return f"{workload.needs} isn't installed"
    return "takes too long on a CPU: add --slow" if workload.slow and device.type == "cpu" and not slow else None


def arguments_of(race: Race, wrt: Sequence[int], device: torch.device) -> Arguments:
    values = {
        str(place): arg.to(device) if isinstance(arg, nn.Module) else map_tensors(lambda t: t.to(device), arg)
        for place, arg in enumerate(race.args)
    }
    return Arguments(map_tensors(lambda _: device, values, torch.device), tuple(values), tuple(map(str, wrt)))


class Trial:
    """Making one runs ours once, which compiles the kernels and shows that the workload measures what it says."""

    def __init__(self, workload: Workload, device: torch.device, seconds: float = timing.SECONDS) -> None:
        self.workload, self.passed = workload, True
        self.cost: Cost | None = None
        self.peers: list[Peer] = []
        self.cpu_bound: CpuBound | None = None
        with tritonops.backend("auto"):
            self.race = workload.make()
        arguments = arguments_of(self.race, workload.wrt, device)
        function = next((entry.function for entry in TABLE if entry.name == workload.op), None)
        with self.as_ours(), timing.refusing_the_interpreter(), _requiring(function or Operator.run):
            ours = runs.as_it_is(self.race.ours, arguments)
        self.engine = Engine(
            arguments, ours, self._judge, [workload.direction], seconds, times_wrong_answers=False, no_grad=False
        )

    @contextlib.contextmanager
    def as_ours(self) -> Iterator[None]:
        with tritonops.backend("auto"), self.race.patch():
            yield

    def call(self, function: Any) -> Call:
        return one_round(function, self.engine.arguments, self.workload.direction)

    def time_ours(self, repeat: Repeat = timing.in_a_loop) -> Cost:
        with self.as_ours():
            self.cost = self.engine.costs(self.race.ours, self.engine.standard, repeat)[self.workload.direction]
        return self.cost

    def time_peer(self, name: str, budget: CompileBudget, repeat: Repeat = timing.in_a_loop) -> Peer:
        """Only an eager peer that disagrees fails the trial: the compiler may reorder arithmetic."""
        compiled, peer = name.endswith(COMPILED), self.race.peer
        assert peer
        if compiled and budget.seconds <= 0:
            return self._noted(name, "skipped", "no time for compiling: see --compile-seconds")
        # The compiler's errors have no common type.
        excused = Exception if compiled else (ImportError, NotImplementedError, torch.OutOfMemoryError)
        unrounded, start = peer if self.race.judge_in_float64 else None, time.monotonic()
        try:
            if compiled:
                torch.compiler.reset()  # past its limit of recompilations, torch silently runs a function eagerly
                peer = torch.compile(peer, dynamic=False)
            outcome = self.engine.enter(peer, repeat, unrounded)
        except excused as error:
            return self._noted(name, "not installed" if isinstance(error, ImportError) else "failed", error)
        finally:
            budget.seconds -= compiled * (time.monotonic() - start)
        if outcome.differences:
            self.passed &= compiled
            return self._noted(name, "disagrees", outcome.differences[0])
        if not outcome.costs:
            return self._noted(name, "skipped", outcome.note)
        self.peers.append(Peer(name=name, status="agrees", note=None, cost=outcome.costs[self.workload.direction]))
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

    def _judge(self, peers: Run) -> tuple[list[str], str]:
        if self.workload.wrt and not peers.gradients:
            raise NotImplementedError("it has no gradient here")
        both = self.engine.standard, peers
        answers = (tuple(run.gradients.values()) if self.workload.wrt else run.outputs for run in both)
        try:
            (self.race.agree or assert_same)(*answers)
        except AssertionError as error:
            return [note_of(error)], ""
        return [], ""

    def _noted(self, name: str, status: str, reason: BaseException | str) -> Peer:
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
