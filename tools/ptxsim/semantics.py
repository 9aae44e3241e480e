"""What each PTX instruction does, as the C++ body of a warp-wide handler, and what it costs.

In a body, `r0`, `r1`, ... are the operands' registers (32 lanes each) and `m` the active lanes.
Costs are issue slots and cycles of latency on a Hopper-class part, rounded.
"""

import re
from dataclasses import dataclass

FLOATS = ("f16", "bf16", "tf32", "f32", "f64")
TYPE = re.compile(r"[bus](8|32|64)|pred|f32|f64|tf32|(b|u|s|f|bf)16(x2)?")
ANY = {
    "mov": "a", "cvta": "a", "add": "a + b", "sub": "a - b", "neg": "-a", "abs": "a < 0 ? -a : a",
    "selp": "r3[l] & 1 ? a : b",
}  # fmt: skip
INTEGER = ANY | {
    "mul": "u64(a) * b", "mad": "u64(a) * b + c", "min": "std::min(a, b)", "max": "std::max(a, b)",
    "div": "b == 0 ? -1 : b == T(-1) && b < 0 ? -a : a / b",
    "rem": "b == 0 ? -1 : b == T(-1) && b < 0 ? 0 : a % b",
    "and": "a & b", "or": "a | b", "xor": "a ^ b", "not": "~a", "cnot": "!a",
    "shl": "u32(r2[l]) >= N ? 0 : u64(a) << (r2[l] & 63)",
    "shr": "u32(r2[l]) >= N ? T(a < 0 ? -1 : 0) : a >> (r2[l] & 63)",
    "popc": "__builtin_popcountll(a)", "clz": "a ? __builtin_clzll(a) - (64 - N) : N",
    "brev": "reverse_bits(a, N)", "bfind": "a ? 63 - __builtin_clzll(a < 0 ? ~a : a) : -1",
    "bfe": "bit_field<T>(a, b, c)", "bfi": "bit_insert(a, b, u8(c), u8(r4[l]))",
    "prmt": "permute(a, b, c)", "lop3": "lookup3(a, b, c, r4[l])",
    "exch": "b", "cas": "a == b ? c : a",
}  # fmt: skip
REAL = ANY | {
    "mul": "a * b", "div": "a / b", "abs": "std::fabs(a)", "copysign": "std::copysign(b, a)",
    "fma": "std::fma(a, b, c)", "mad": "std::fma(a, b, c)",
    "min": "a < b || b != b || a == b && std::signbit(a) ? a : b",
    "max": "a > b || b != b || a == b && std::signbit(b) ? a : b",
    "rcp": "1 / a", "sqrt": "std::sqrt(a)", "rsqrt": "1 / std::sqrt(a)", "tanh": "std::tanh(a)",
    "ex2": "std::exp2(a)", "lg2": "std::log2(a)", "sin": "std::sin(a)", "cos": "std::cos(a)",
}  # fmt: skip
COMPARE = {
    "eq": "a == b", "ne": "a < b || a > b", "lt": "a < b", "le": "a <= b", "gt": "a > b",
    "ge": "a >= b", "lo": "a < b", "ls": "a <= b", "hi": "a > b", "hs": "a >= b",
    "equ": "!(a < b || a > b)", "neu": "a != b", "ltu": "!(a >= b)", "leu": "!(a > b)",
    "gtu": "!(a <= b)", "geu": "!(a < b)", "num": "a == a && b == b", "nan": "a != a || b != b",
}  # fmt: skip
CLASSIFY = {
    "finite": "std::isfinite(a)", "infinite": "std::isinf(a)", "number": "a == a", "notanumber": "a != a",
}  # fmt: skip
ROUND = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


@dataclass(frozen=True)
class Meaning:
    body: str
    outputs: int = 1
    cost: int = 1
    latency: int = 4


@dataclass(frozen=True)
class Op:
    name: str
    flags: list[str]
    types: list[str]
    shape: tuple[int, ...]

    def flag(self, options: "dict[str, str] | tuple[str, ...]") -> str:
        return next((f for f in self.flags if f in options), "")


def meaning(opcode: str, shape: tuple[int, ...]) -> Meaning:
    """An instruction that is not modelled faults when it is reached, not when it is loaded."""
    name, *flags = (part.split("::")[0] for part in opcode.split("."))
    op = Op(name, flags, [f for f in flags if TYPE.fullmatch(f)], shape)
    try:
        return FAMILIES.get(name, _arithmetic)(op)
    except (KeyError, IndexError):
        return Meaning(f'throw Fault{{"ptxsim does not model {opcode}"}};', outputs=0)


def _bits(kind: str) -> int:
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(re.sub(r"\D", "", kind))


def _ctype(kind: str) -> str:
    if kind in FLOATS:
        return "double" if kind == "f64" else "float"
    return "u32" if kind == "pred" else kind.replace("b", "u")


def _get(kind: str, raw: str) -> str:
    return f"get_{kind}({raw})" if kind in FLOATS else f"{_ctype(kind)}({raw})"


def _put(kind: str, value: str) -> str:
    if kind == "pred":
        return f"u64(({value}) & 1)"
    return f"put_{kind}({value})" if kind in FLOATS else f"u64({_ctype(kind)}({value}))"


def _apply(kind: str, expression: str, inputs: list[str], result: str = "") -> str:
    """The raw bits of `expression` over raw `inputs`, which it names a, b and c."""
    if kind.endswith("x2"):
        low = _apply(kind[:-2], expression, inputs)
        high = _apply(kind[:-2], expression, [f"({raw} >> 16)" for raw in inputs])
        return f"({low} & 0xffff | {high} << 16)"
    names = "".join(f"T {name} = {_get(kind, raw)}; " for name, raw in zip("abc", inputs, strict=False))
    head = f"using T = {_ctype(kind)}; constexpr u32 N = {_bits(kind)}; {names}"
    return f"[&] {{ {head}return {_put(result or kind, expression)}; }}()"


def _each(statement: str) -> str:
    return f"lanes(m, [&](u32 l) {{ {statement} }});"


def _inputs(op: Op) -> list[str]:
    return [f"r{i}[l]" for i in range(op.shape[0], sum(op.shape))]


def _arithmetic(op: Op) -> Meaning:
    kind, result = op.types[-1], ""
    if op.flag(("cc", "sat", "shiftamt")) or (op.name == "prmt" and len(op.flags) > 1):
        raise KeyError(op.name)
    real = kind.removesuffix("x2") in FLOATS
    expression = (REAL if real else INTEGER)[op.name]
    if "relu" in op.flags:
        if real or op.name not in ("min", "max"):
            raise KeyError(op.name)
        expression = f"std::max(T(0), {expression})"
    wide = "__int128" if kind == "s64" else "unsigned __int128" if kind == "u64" else kind[0] + "64"
    if "xorsign" in op.flags:
        magnitude = f"std::f{op.name}(std::fabs(a), std::fabs(b))"
        expression = f"std::signbit(a) != std::signbit(b) ? -{magnitude} : {magnitude}"
    if "wide" in op.flags:
        result = f"{kind[0]}{2 * _bits(kind)}"
        expression = f"{wide}(a) * b" + (" + r3[l]" if op.name == "mad" else "")
    elif "hi" in op.flags:
        expression = f"(({wide})a * b >> N)" + (" + c" if op.name == "mad" else "")
    elif op.name == "div" and op.flag(("full", "approx")):
        expression = "fast_divide(a, b)"
    elif "NaN" in op.flags:
        expression = f"a != a || b != b ? T(NAN) : ({expression})"
    elif mode := op.flag(("rz", "rm", "rp")):
        exact = expression.replace("std::fma(a, b, c)", "a * b + c")
        exact = re.sub(r"\ba\b", "(long double)a", exact)
        expression = f"directed<T>({exact}, '{mode[1]}')"
    if op.name in ("min", "max") and len(op.shape) != 3:
        raise KeyError(op.name)
    cost = _cost(op, kind, real)
    body = _each(f"r0[l] = {_apply(kind, expression, _inputs(op), result)};")
    return Meaning(body, cost=cost, latency=min(4 * cost, 20 + 2 * cost))


def _cost(op: Op, kind: str, real: bool) -> int:
    double = _bits(kind) == 64
    if op.name in ("mov", "cvta"):
        return 0
    if op.name in ("div", "rem") and not real:
        return 70 if double else 20
    if op.name in ("div", "rcp", "sqrt") and not op.flag(("full", "approx")):
        return 30 if double else 10
    if op.name in ("div", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh"):
        return 4
    return (3 if op.name in ("mul", "mad") and not real else 2) if double else 1


def _move(op: Op) -> Meaning:
    width = _bits(op.types[0]) // max(op.shape)
    ones = f"{2**width - 1}ull"
    if op.shape[0] > 1:
        parts = (f"r{i}[l] = x >> {i * width} & {ones};" for i in range(op.shape[0]))
        body = f"u64 x = r{op.shape[0]}[l]; {' '.join(parts)}"
    else:
        parts = (f"({raw} & {ones}) << {i * width}" for i, raw in enumerate(_inputs(op)))
        body = f"r0[l] = {' | '.join(parts)};"
    return Meaning(_each(body), op.shape[0], cost=0, latency=0)


def _funnel(op: Op) -> Meaning:
    count = "r3[l] & 31" if "wrap" in op.flags else "std::min(u32(r3[l]), 32u)"
    shift = f"<< ({count}) >> 32" if "l" in op.flags else f">> ({count})"
    return Meaning(_each(f"r0[l] = u32((r2[l] << 32 | u32(r1[l])) {shift});"))


def _compare(op: Op) -> Meaning:
    kind, test, n = op.types[-1], COMPARE[op.flags[0]], op.shape[0]
    inputs = _inputs(op)
    if kind.endswith("x2"):
        high = [f"({raw} >> 16)" for raw in inputs]
        values = [_apply(kind[:-2], test, raws[:2], "pred") for raws in (inputs, high)]
    else:
        value = _apply(kind, test, inputs[:2], "pred")
        values = [value, f"!{value}"]
    if join := op.flag(("and", "or", "xor")):
        values = [f"({v} {INTEGER[join][2]} {inputs[2]}) & 1" for v in values]
    body = "".join(f"u64 v{i} = {values[i]}; " for i in range(n))
    return Meaning(_each(body + "".join(f"r{i}[l] = v{i}; " for i in range(n))), n)


def _classify(op: Op) -> Meaning:
    return Meaning(_each(f"r0[l] = {_apply(op.types[0], CLASSIFY[op.flags[0]], _inputs(op), 'pred')};"))


def _convert(op: Op) -> Meaning:
    to, source = op.types[-2:]
    values = [_get(source, raw) for raw in _inputs(op)]
    if mode := op.flag(ROUND):
        values = [f"std::{ROUND[mode]}({v})" for v in values]
    elif (mode := op.flag(("rz", "rm", "rp"))) and to in ("f32", "f64"):
        values = [f"directed<{_ctype(to)}>({v}, '{mode[1]}')" for v in values]
    elif mode == "rz" and to in ("f16", "bf16"):
        rounded = _put(to, values[0])
        away = f"std::fabs(get_{to}({rounded})) > std::fabs(double({values[0]}))"
        return Meaning(_each(f"r0[l] = {rounded} - ({away});"), cost=2, latency=12)
    elif mode or op.flag(("relu", "satfinite")) or source.endswith("x2"):
        raise KeyError(mode)
    if to.endswith("x2"):
        result = f"{_put(to[:-2], values[0])} << 16 | {_put(to[:-2], values[1])}"
    elif to in FLOATS:
        unit = f"std::fmin(std::fmax({values[0]}, 0), 1)"
        result = _put(to, unit if "sat" in op.flags else values[0])
    else:
        clamps = source in FLOATS or "sat" in op.flags
        result = _put(to, f"saturate<{_ctype(to)}>({values[0]})" if clamps else values[0])
    cost = 2 if to in FLOATS or source in FLOATS else int(to == "s64")
    return Meaning(_each(f"r0[l] = {result};"), cost=cost, latency=6 * cost)


def _locate(op: Op, register: int, size: int, access: str) -> str:
    """Fills `p` with one host pointer per active lane."""
    where = f"r{register}, in.offset[0], m, {size}"
    if "shared" in op.flags:
        return f"u8* p[32]; w.scratch(w, {where}, p);"
    if "param" in op.flags:
        return f"u8* p[32]; ACTIVE(l, m) p[l] = (u8*)w.params + r{register}[l] + in.offset[0];"
    if "local" in op.flags:
        return (
            f"u8* p[32]; ACTIVE(l, m) {{ u64 at = r{register}[l] + in.offset[0];"
            f'if (at > w.local_size - {size}) throw Fault{{"local memory out of bounds"}};'
            "p[l] = w.local + l * w.local_size + at; }"
        )
    acquire = "w.acquire();" if op.flag(("acquire", "acq_rel")) else ""
    return f"u8* p[32]; {acquire} w.global(w, {where}, {access}, p);"


def _cell(kind: str) -> str:
    return f"{'s' if kind[0] == 's' else 'u'}{_bits(kind)}"


def _load(op: Op) -> Meaning:
    kind, n = op.types[-1], op.shape[0]
    access = "SYNC_READ" if op.flag(("volatile", "relaxed", "acquire")) else "READ"
    reads = "".join(f"r{i}[l] = (({_cell(kind)}*)p[l])[{i}]; " for i in range(n))
    body = f"{_locate(op, n, n * _bits(kind) // 8, access)} ACTIVE(l, m) {{ {reads}}}"
    return Meaning(body, n, *((0, 0) if "param" in op.flags else (1, 30)))


def _store(op: Op) -> Meaning:
    kind, n = op.types[-1], op.shape[1]
    if "param" in op.flags:
        return Meaning("", outputs=0, cost=0)
    ordered = op.flag(("volatile", "relaxed", "release"))
    write = "memcpy(" if ordered or op.flag(("shared", "local")) else "w.store(w, "
    values = ", ".join(f"{_cell(kind)}({raw})" for raw in _inputs(op)[:n])
    body = _locate(op, 0, n * _bits(kind) // 8, "ATOMIC" if ordered else "WRITE")
    body += f"ACTIVE(l, m) {{ {_cell(kind)} v[] = {{{values}}}; {write}p[l], v, sizeof v); }}"
    return Meaning(body, outputs=0)


def _atomic(op: Op) -> Meaning:
    kind, n = op.types[-1], op.shape[-1]
    outputs = n if op.name == "atom" else 0
    action = op.flag(("add", "min", "max", "and", "or", "xor", "exch", "cas"))
    expression = (REAL if kind.removesuffix("x2") in FLOATS else INTEGER)[action]
    steps = ""
    for i in range(n):
        inputs = [f"old{i}", f"r{outputs + 1 + i}[l]", *(["r3[l]"] if action == "cas" else [])]
        steps += f"u64 old{i} = cell[{i}]; cell[{i}] = {_apply(kind, expression, inputs)}; "
    steps += "".join(f"r{i}[l] = old{i}; " for i in range(outputs))
    body = _locate(op, outputs, n * _bits(kind) // 8, "ATOMIC")
    return Meaning(f"{body} ACTIVE(l, m) {{ auto cell = ({_cell(kind)}*)p[l]; {steps}}}", outputs, 1, 60)


def _reduce_angle(op: Op) -> Meaning:
    if "local" not in op.flags:
        body = "ACTIVE(l, m) { s32 q; r0[l] = put_f64(reduce_angle(get_f64(r2[l]), &q)); r1[l] = u32(q); }"
        return Meaning(body, outputs=2, cost=200, latency=800)
    body = "ACTIVE(l, m) r0[l] = put_f64(reduce_angle(get_f64(r1[l]), (s32*)p[l]));"
    return Meaning(f"{_locate(op, 2, 4, 'WRITE')} {body}", cost=200, latency=800)


def _async_copy(op: Op) -> Meaning:
    if op.flag(("commit_group", "wait_group", "wait_all")):
        return Meaning("", outputs=0)
    if "bulk" in op.flags:
        raise KeyError("bulk")
    body = f"""u32 size = r2[0], wanted = 0; u8 *to[32], *from[32];
      ACTIVE(l, m) wanted |= u32(u32(r{min(3, len(op.shape) - 1)}[l]) != 0) << l;
      w.scratch(w, r0, in.offset[0], m, size, to);
      w.global(w, r1, in.offset[1], wanted, size, READ, from);
      ACTIVE(l, m) memset(to[l], 0, size);
      ACTIVE(l, wanted) memcpy(to[l], from[l], u32(r{min(3, len(op.shape) - 1)}[l]));"""
    return Meaning(body, outputs=0)


def _shuffle(op: Op) -> Meaning:
    n, mode = op.shape[0], op.flag(("up", "down", "bfly", "idx"))
    lane = {"up": "l - b", "down": "l + b", "bfly": "l ^ b", "idx": "l & seg | b & ~seg"}[mode]
    body = f"""u64 v[32]; memcpy(v, r{n}, sizeof v);
      ACTIVE(lane, m) {{ s32 l = lane, b = r{n + 1}[l] & 31, c = r{n + 2}[l], seg = c >> 8 & 31;
        s32 edge = l & seg | c & 31 & ~seg, j = {lane};
        bool valid = j {">=" if mode == "up" else "<="} edge;
        r0[l] = v[valid ? j : l]; {"r1[l] = valid;" * (n - 1)} }}"""
    return Meaning(body, n, cost=2, latency=25)


def _vote(op: Op) -> Meaning:
    results = {"ballot": "set", "any": "set != 0", "all": "set == m", "uni": "!set || set == m"}
    body = "u32 set = 0; ACTIVE(l, m) set |= (r1[l] & 1) << l;"
    return Meaning(f"{body} ACTIVE(l, m) r0[l] = {results[op.flag(results)]};", latency=12)


def _reduce(op: Op) -> Meaning:
    step = _apply(op.types[-1], INTEGER[op.flag(INTEGER)], ["sum", "r1[j]"])
    body = f"""u64 v[32]; u32 done = 0;
      ACTIVE(l, m) {{ if (done >> l & 1) continue;
        u32 group = r2[l] & m; u64 sum = r1[l];
        ACTIVE(j, group & ~(1u << l)) sum = {step};
        ACTIVE(j, group) v[j] = sum;
        done |= group; }}
      ACTIVE(l, m) r0[l] = v[l];"""
    return Meaning(body, cost=2, latency=30)


def _matrix_move(op: Op) -> Meaning:
    loads = op.name == "ldmatrix"
    n = op.shape[0 if loads else 1]
    if op.types != ["b16"] or "m8n8" not in op.flags:
        raise KeyError(op.name)
    row, column = ("2 * (l % 4) + h", "l / 4") if "trans" in op.flags else ("l / 4", "2 * (l % 4) + h")
    cell, half = f"((u16*)p[8 * i + {row}])[{column}]", f"((u16*)(w[in.slot[i + {int(not loads)}]] + l))[h]"
    body = f"""u8* p[32]; w.scratch(w, r{n if loads else 0}, in.offset[0], {2 ** (8 * n) - 1}u, 16, p);
      for (int i = 0; i < {n}; i++) for (int l = 0; l < 32; l++) for (int h = 0; h < 2; h++) {{
        u16 value; memcpy(&value, &{cell if loads else half}, 2); memcpy(&{half if loads else cell}, &value, 2); }}"""
    return Meaning(body, n if loads else 0, latency=30)


def _matrix_multiply(op: Op) -> Meaning:
    result, kind = op.types[:2]
    m, depth = map(int, re.findall(r"m(\d+)n8k(\d+)", ".".join(op.flags))[0])
    if result not in ("f32", "f64", "s32") or kind not in (*FLOATS, "s8"):
        raise KeyError(kind)
    per, halves = max(32 // _bits(kind), 1), m // 8
    n, a, b, _ = op.shape
    element = _get(kind, f"w[in.slot[{{}} + i]][l] >> {_bits(kind)} * h")
    loop = "for (int i = 0; i < {}; i++) for (int l = 0; l < 32; l++) for (int h = 0; h < {}; h++)"
    body = f"""double A[{m}][{depth}], B[8][{depth}];
      {loop.format(a, per)}
        A[l / 4 + 8 * (i % {halves})][(l % 4 + 4 * (i / {halves})) * {per} + h] = {element.format(n)};
      {loop.format(b, per)} B[l / 4][(l % 4 + 4 * i) * {per} + h] = {element.format(n + a)};
      {loop.format(n, 1)} {{
        double sum = {_get(result, f"w[in.slot[{n + a + b} + i]][l]")};
        for (int k = 0; k < {depth}; k++) sum += A[l / 4 + 8 * (i / 2)][k] * B[2 * (l % 4) + i % 2][k];
        w[in.slot[i]][l] = {_put(result, "saturate<s32>(sum)" if result == "s32" else "sum")}; }}"""
    return Meaning(body, n, cost=4, latency=32)


FAMILIES = {
    "mov": _move, "shf": _funnel, "setp": _compare, "testp": _classify, "cvt": _convert,
    "ld": _load, "st": _store, "atom": _atomic, "red": _atomic, "cp": _async_copy,
    "shfl": _shuffle, "vote": _vote, "redux": _reduce, "reduce_angle": _reduce_angle,
    "ldmatrix": _matrix_move, "stmatrix": _matrix_move, "mma": _matrix_multiply,
    "fence": lambda op: Meaning("w.acquire();", outputs=0),
    "membar": lambda op: Meaning("w.acquire();", outputs=0),
    "trap": lambda op: Meaning('throw Fault{"device assertion failed"};', outputs=0),
    "activemask": lambda op: Meaning("ACTIVE(l, m) r0[l] = m;"),
    **dict.fromkeys(("bra", "bar", "barrier", "ret", "exit", "nanosleep"), lambda op: Meaning("", 0)),
}  # fmt: skip
