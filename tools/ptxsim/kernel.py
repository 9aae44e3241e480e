"""Loads one PTX entry point and launches it on CPU tensors."""

import ctypes
import os
import struct
from collections.abc import Container, Sequence
from ctypes import c_char, c_int32, c_int64, c_uint64, c_void_p
from typing import Any

import torch

from . import native, report
from .parse import PER_LAUNCH, parse, rejoin_points
from .semantics import meaning

BARRIER, SHARED_BARRIER = 2, 4
KINDS = {"bra": 1, "bar": BARRIER, "barrier": BARRIER, "ret": 3, "exit": 3}
GRID_LIMITS = (2**31 - 1, 65535, 65535)
BRANCHES_PER_BLOCK = 200_000_000
SLOW_FLOAT64 = 64  # issue slots of a float64 instruction on GeForce, L4 and A10 cards
DATA_MOVES = ("ld", "st", "mov", "selp")


class KernelFault(RuntimeError):
    """The kernel did something that is an error, or undefined, on a GPU."""


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Instr(ctypes.Structure):
    _fields_ = [
        ("run", c_void_p),
        ("offset", c_int64 * 2),
        *_fields(c_int32, "kind guard negated target rejoin outputs operands cost latency"),
        ("slot", c_int32 * 21),
    ]


class _Launch(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "code params constants buffers"),
        *_fields(c_int64, "registers constant_count buffer_count shared_size local_size threads row"),
        ("grid", c_int64 * 3),
        *_fields(c_int64, "races reverse budget"),
        ("counts", c_uint64 * 8),
        *_fields(c_int64, "fault_pc other_pc fault_buffer"),
        ("fault", c_char * 256),
    ]


class Kernel:
    def __init__(
        self, ptx: str, entry: str, name: str, registers: int, spilled: int = 0, written: Container[str] | None = None
    ) -> None:
        """If `written` is given, only the barriers from those source lines order global memory."""
        self.name, self.registers, self.spilled = name, registers, spilled
        self.program = program = parse(ptx, entry)
        meanings = {key: meaning(*key) for key in {(i.opcode, i.shape) for i in program.instructions}}
        handlers = native.handlers({m.body for m in meanings.values()})
        rejoin = rejoin_points(program)
        slow_float64 = os.environ.get("PTXSIM_SLOW_FLOAT64", "0") == "1"
        self.code = (_Instr * len(program.instructions))()
        for pc, (op, out) in enumerate(zip(program.instructions, self.code, strict=False)):
            m, slots = meanings[op.opcode, op.shape], op.slots[:21]
            out.run, out.outputs, out.cost, out.latency = handlers[m.body], m.outputs, m.cost, m.latency
            if slow_float64 and "f64" in op.opcode and op.name not in DATA_MOVES:
                out.cost, out.latency = SLOW_FLOAT64 * max(m.cost // 3, 1), 10 * m.latency
            out.kind = 0 if ".warp" in op.opcode else KINDS.get(op.name, 0)
            if out.kind == BARRIER and written is not None and op.source not in written:
                out.kind = SHARED_BARRIER
            out.guard, out.negated, out.operands = op.guard, op.negated, len(slots)
            out.slot[: len(slots)], out.offset[: len(op.offsets)] = slots, op.offsets
            out.target, out.rejoin = program.labels.get(op.label, -1), rejoin.get(pc, -1)
        self.tables = {
            slot: torch.frombuffer(bytearray(data), dtype=torch.uint8) for slot, data in program.tables.items()
        }

    def launch(
        self, grid: Sequence[int], threads: int, args: Sequence[tuple[str, Any]], shared: int = 0, row: int = 0
    ) -> None:
        """`args` are (name, value), and parameters past them get zero. `row` is a 2-D block's width."""
        grid, row = (*grid, 1, 1)[:3], row or threads
        if any(not 0 <= size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=False)):
            raise KernelFault(f"{self.name}: grid {grid} is past the limits {GRID_LIMITS}")
        if 0 in grid:
            return
        program = self.program
        values = [value for _, value in args] + [0] * (len(program.params) - len(args))
        params = b"".join(map(pack, program.params, values))
        constants = program.constants | {slot: t.data_ptr() for slot, t in self.tables.items()}
        constants |= {program.slot(n): v for n, v in zip(PER_LAUNCH, (row, threads // row, *grid), strict=False)}
        spans = _spans([*args, *(("a constant table", t) for t in self.tables.values())])
        keep = [
            ctypes.create_string_buffer(params),
            _words([word for pair in constants.items() for word in pair]),
            _words([word for start, end, item, _ in spans for word in (start, end - start, item)]),
        ]
        shared += program.shared_size
        request = _Launch(
            *map(ctypes.addressof, (self.code, *keep)),
            *(len(program.slots), len(constants), len(spans), shared, program.local_size, threads),
            row,
            grid,
            os.environ.get("PTXSIM_RACES", "1") == "1",
            os.environ.get("PTXSIM_REVERSE", "0") == "1",
            BRANCHES_PER_BLOCK,
        )
        if native.scheduler().run(ctypes.byref(request)):
            text = f"{self.name}: {request.fault.decode()}"
            if request.fault_buffer >= 0:
                text += f" in {spans[request.fault_buffer][3]}"
            for word, pc in (("at", request.fault_pc), ("against", request.other_pc)):
                if pc >= 0:
                    op = program.instructions[pc]
                    text += f"\n  {word} {op.source or pc} ({op.opcode})"
            raise KernelFault(text)
        blocks = grid[0] * grid[1] * grid[2]
        shape = (blocks, threads, self.registers, self.spilled, shared)
        report.record(report.Launch(self.name, *shape, *request.counts))


def _words(values: list[int]) -> Any:
    return (c_uint64 * len(values))(*values)


def pack(kind: str, value: Any) -> bytes:
    if hasattr(value, "data_ptr"):
        value = value.data_ptr()
    if isinstance(value, float):
        return struct.pack("<d", value) if kind[1:] == "64" else struct.pack("<f4x", ctypes.c_float(value).value)
    return (int(value or 0) % 2**64).to_bytes(8, "little")


def _spans(args: Sequence[tuple[str, Any]]) -> list[tuple[int, int, int, str]]:
    """The bytes that each tensor argument can reach, overlapping ones merged."""
    found = []
    for name, value in args:
        t = getattr(value, "base", value)  # triton.reinterpret wraps a tensor
        if isinstance(t, torch.Tensor) and t.numel():
            length = 1 + sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=False))
            found.append((t.data_ptr(), t.data_ptr() + length * t.itemsize, t.itemsize, name))
    merged: list[tuple[int, int, int, str]] = []
    for start, end, item, name in sorted(found):
        if merged and start < merged[-1][1]:
            first = merged.pop()
            start, end, item, name = first[0], max(end, first[1]), min(item, first[2]), f"{first[3]}/{name}"
        merged.append((start, end, item, name))
    return merged
