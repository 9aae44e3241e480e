"""How a benchmark says what it measures, and which operators that leaves without a workload."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pytest

import bench
from tritonops._cases.entry import Entry

Benchmark = Callable[..., None]


@dataclass(frozen=True)
class Declaration:
    ops: tuple[str, ...]
    model: str | None = None
    size: str = ""
    sweep_unit: str | None = None

    def __call__(self, benchmark: Benchmark) -> Benchmark:
        vars(benchmark)["declaration"] = self
        return pytest.mark.parametrize("op", self.ops)(benchmark) if len(self.ops) > 1 else benchmark


def declaration_of(benchmark: object) -> Declaration | None:
    return getattr(benchmark, "declaration", None)


def workload(*ops: str, model: str | None, size: str = "") -> Callable[[Benchmark], Benchmark]:
    """Names a benchmark. With several `ops` it runs once for each, and takes the name as its argument `op`.

    Args:
        ops: Names in the case table. The benchmark fails if it doesn't call the function of that name.
        model: The model that the sizes come from, or None for a stress case.
        size: What the tables say of the inputs. It and `model` are formatted with the benchmark's parameters.
    """
    return Declaration(ops, model, size)


def sweep(op: str, unit: str, sizes: Sequence[int], large: Sequence[int] = ()) -> Callable[[Benchmark], Benchmark]:
    """Runs a benchmark at each `size`, for a plot whose axis is `unit`. On a CPU the `large` ones need `--slow`."""
    cases = [*sizes, *(pytest.param(size, marks=pytest.mark.slow_on_cpu) for size in large)]
    declare = Declaration((op,), None, "{size:,} " + unit, unit)
    return lambda benchmark: pytest.mark.parametrize("size", cases)(declare(benchmark))


def both_passes(*positions: int) -> pytest.MarkDecorator:
    """Runs a benchmark forward, and backward to the arguments at `positions`. It hands its `wrt` on to `race`."""
    return pytest.mark.parametrize("wrt", [(), positions], ids=["forward", "backward"])


def describe(item: pytest.Function) -> dict[str, Any]:
    """The fields of a result's row that are known before the benchmark runs."""
    callspec = getattr(item, "callspec", None)
    parameters, ids = (callspec.params, callspec.id.split("-")) if callspec else ({}, [])
    declared = declaration_of(item.function) or Declaration((item.originalname.removeprefix("test_"),))
    op = parameters["op"] if len(declared.ops) > 1 else declared.ops[0]
    size = declared.size.format(**parameters) or " ".join(i for i in ids if i not in (op, "forward", "backward"))
    return {
        "op": op,
        "model": declared.model and declared.model.format(**parameters),
        "size": size,
        "sweep": {"unit": declared.sweep_unit, "size": parameters["size"]} if declared.sweep_unit else None,
    }


def first_of_each_pass(items: Iterable[pytest.Function]) -> list[pytest.Function]:
    """For each operator, its first forward and its first backward workload that is named after a model."""
    first: dict[tuple[str, bool], pytest.Function] = {}
    for item in items:
        row, callspec = describe(item), getattr(item, "callspec", None)
        if row["model"]:
            first.setdefault((row["op"], bool(callspec and callspec.params.get("wrt"))), item)
    return list(first.values())


def all_benchmarks() -> Iterator[Benchmark]:
    for module in pkgutil.iter_modules(bench.__path__):
        if module.name.startswith("test_"):
            members = vars(importlib.import_module(f"bench.{module.name}"))
            yield from (function for name, function in members.items() if name.startswith("test_"))


def uncovered(entries: Iterable[Entry], benchmarks: Iterable[Benchmark]) -> list[str]:
    """The passes of the entries with a kernel that have no workload named after a model."""
    covered = {pair for benchmark in benchmarks for pair in _covered_by(benchmark)}
    return [
        f"{entry.name} {direction}"
        for entry in entries
        for direction in (("forward", "backward") if entry.differentiable else ("forward",))
        if entry.has_kernel and (entry.name, direction) not in covered
    ]


def _covered_by(benchmark: Benchmark) -> list[tuple[str, str]]:
    marks = getattr(benchmark, "pytestmark", [])
    declared = declaration_of(benchmark)
    ops = declared.ops if declared and declared.model else ()
    wrts = next((mark.args[1] for mark in marks if mark.name == "parametrize" and mark.args[0] == "wrt"), [()])
    positions = [getattr(wrt, "values", [wrt])[0] for wrt in wrts]  # `pytest.param` wraps its value
    return [(op, "backward" if wrt else "forward") for op in ops for wrt in positions]
