"""The result file: its fields, and the one way to write and to read it. The benchmarks page explains the fields.

A file stays readable for good. A new field must be optional; any other change raises `VERSION`, and `load` then
upgrades the older files. `tests/formats/` keeps a file of each version for the tests.
"""

import json
import math
import types
import typing
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypedDict

import torch

from tritonops.diagnostics import machine
from tritonops.diagnostics.benchmark.timing import Cost

FORMAT, VERSION = "tritonops-benchmarks", 1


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


class Overhead(TypedDict):
    custom_op: float
    wrapper: float


class Wrapper(TypedDict):
    bound: float
    calls: dict[str, Overhead]
    checks: dict[str, float]


class Failure(TypedDict):
    test: str
    message: str


class Stage(TypedDict):
    selection: list[str]
    status: str
    exit_code: int | None
    seconds: float
    counts: dict[str, int]
    failures: list[Failure]
    unfinished: list[str]
    skip_reasons: dict[str, int]


class Device(TypedDict):
    type: str
    name: str


class Host(TypedDict):
    cpu: str
    system: str
    torch_threads: int


class _Optional(TypedDict, total=False):
    tuning: str | None
    skipped: dict[str, str]  # the reason for each workload that has no row
    failed: dict[str, str]


class Result(_Optional):
    format: str
    format_version: int
    date: str
    commit: str | None
    device: Device
    host: Host
    versions: dict[str, str | None]
    passed: bool
    stages: dict[str, Stage]
    wrapper: Wrapper | None
    benchmarks: list[Row]


class ResultError(ValueError):
    """The file isn't a result that this release can read."""


def begun(device: torch.device, commit: str | None = None) -> Result:
    """A result with nothing measured yet."""
    date = datetime.now(timezone.utc).isoformat(timespec="seconds")
    header = {"format": FORMAT, "format_version": VERSION, "date": date, "commit": commit, **machine.describe(device)}
    return typing.cast(Result, header | {"passed": False, "stages": {}, "wrapper": None, "benchmarks": []})


def save(result: Result, path: Path) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(result, indent=1) + "\n")
    partial.replace(path)


def load(path: Path) -> Result:
    try:
        result = json.loads(path.read_bytes())
    except ValueError as error:
        raise ResultError(f"{path} is damaged or isn't JSON: {error}") from error
    if not isinstance(result, dict) or result.get("format") != FORMAT:
        raise ResultError(f"{path} isn't a result of tritonops' benchmarks: its 'format' isn't {FORMAT!r}")
    version = result.get("format_version")
    if type(version) is not int or version < 1:
        raise ResultError(f"{path} is damaged: format_version is {version!r}")
    if version > VERSION:
        raise ResultError(f"{path} has format version {version}, and this release reads up to {VERSION}: update it")
    _check(result, Result, f"{path} is damaged: result")
    return typing.cast(Result, result)


def fastest_peer(row: Row) -> tuple[str, Cost] | None:
    """Of those that agree, provided that the workload passed."""
    timed = [(peer["name"], peer["cost"]) for peer in row["peers"] if peer["cost"] and row["passed"]]
    return min(timed, key=lambda peer: peer[1]["seconds"]["median"], default=None)


def _check(value: Any, kind: Any, place: str) -> None:
    """Raises unless `value` is of the type `kind`. Unknown fields pass: a later release may add some."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        if value is not None:
            _check(value, arguments[0], place)
        return
    expected = dict if typing.is_typeddict(kind) else origin or kind
    if type(value) not in ((int, float) if kind is float else (expected,)):
        raise ResultError(f"{place} must be of type {expected.__name__}, got {value!r:.60}")
    if kind is float and not 0 <= value < math.inf:
        raise ResultError(f"{place} must be finite and not negative, got {value}")
    if origin:
        for key, item in enumerate(value) if origin is list else value.items():
            _check(item, arguments[-1], f"{place}[{key!r}]")
    elif expected is dict:
        for name, field_kind in kind.__annotations__.items():
            if name in value:
                _check(value[name], field_kind, f"{place}.{name}")
            elif name in kind.__required_keys__:
                raise ResultError(f"{place} has no {name!r}")
