"""Turns the text of one PTX entry point into instructions over numbered register slots."""

import re
import struct
from dataclasses import dataclass, field

# The scheduler fills these slots, in this order.
SPECIAL = ("%tid.x", "%tid.y", "%laneid", "%warpid", "%ctaid.x", "%ctaid.y", "%ctaid.z")
# These are the same for a whole launch, so they are constants.
PER_LAUNCH = ("%ntid.x", "%ntid.y", "%nctaid.x", "%nctaid.y", "%nctaid.z")
FIXED = {"%tid.z": 0, "%ntid.z": 1, "WARP_SZ": 32}
VARIABLE = re.compile(
    r"(\.extern\s+)?\.(global|const|shared|local)\s+\.align\s+\d+\s+\.[bufs](\d+)\s+([\w$]+)"
    r"(?:\[(\d*)\])?\s*(?:=\s*\{?([^;}]*)\}?)?\s*;"
)


@dataclass
class Instruction:
    opcode: str
    shape: tuple[int, ...]  # registers in each operand: a vector has several
    slots: list[int]
    offsets: list[int]
    guard: int = -1
    negated: bool = False
    label: str = ""
    source: str = ""

    @property
    def name(self) -> str:
        return self.opcode.split(".")[0]


@dataclass
class Program:
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    slots: dict[str, int] = field(default_factory=lambda: {n: i for i, n in enumerate(SPECIAL)})
    constants: dict[int, int] = field(default_factory=dict)
    params: list[str] = field(default_factory=list)  # PTX types; each takes eight bytes
    tables: dict[int, bytes] = field(default_factory=dict)  # slot of its address -> contents
    shared_size: int = 0
    local_size: int = 0

    def slot(self, token: str) -> int:
        if token not in self.slots:
            self.slots[token] = len(self.slots)
            if (value := _literal(token)) is not None:
                self.constants[self.slots[token]] = value % 2**64
        return self.slots[token]


def entry_names(ptx: str) -> list[str]:
    return re.findall(r"\.entry\s+([\w$]+)", ptx)


def parse(ptx: str, entry: str) -> Program:
    files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]+)"', ptx))
    ptx = re.sub(r"//[^\n]*", "", ptx)
    head = re.search(rf"\.entry\s+{re.escape(entry)}\s*\(([^)]*)\)[^{{]*\{{", ptx)
    if head is None:
        raise KeyError(f"no entry point {entry}")
    body = ptx[head.end() : _closing_brace(ptx, head.end())]
    program = Program()
    for kind, name in re.findall(r"\.param\s+\.(\w+)[^,]*\s([\w$]+)\s*(?:,|$)", head[1]):
        program.constants[program.slot(name)] = 8 * len(program.params)
        program.params.append(kind)
    _place_variables(program, ptx, body)
    source = ""
    body = re.sub(r"\.loc\s+(\d+)\s+(\d+)[^\n]*", r".loc \1 \2;", body)
    # The arguments and the result of a call are treated as registers.
    body = re.sub(r"st\.param(\.\w+)\s+\[(param\d+)(?:\+0)?\]", r"mov\1 \2", body)
    body = re.sub(r"ld\.param(\.\w+\s+%\w+,\s*)\[(retval\d+)(?:\+0)?\]", r"mov\1\2", body)
    body = re.sub(r"ld\.param(\.\w+\s+%\w+,\s*)\[(retval\d+)\+(\d+)\]", r"mov\1\2_\3", body)
    for statement in body.split(";"):
        while label := re.match(r"[\s{}]*([\w$]+):(?!:)", statement):
            program.labels[label[1]] = len(program.instructions)
            statement = statement[label.end() :]
        statement = statement.lstrip("{} \t\n").rstrip()
        if statement.startswith(".loc "):
            _, file, line = statement.split()
            source = f"{files.get(file, '?')}:{line}"
        elif statement and not statement.startswith("."):
            program.instructions.append(_instruction(program, statement, source))
    program.instructions.append(Instruction("ret", (), [], []))
    _mark_local_accesses(program)
    return program


def rejoin_points(program: Program) -> dict[int, int]:
    """Maps each branch to its immediate post-dominator, or to -1 where that is the exit."""
    code = program.instructions
    jumps = [i for i, op in enumerate(code) if op.name in ("bra", "ret", "exit", "trap")]
    starts = sorted({0, len(code), *program.labels.values(), *(i + 1 for i in jumps)})
    block_at = {start: block for block, start in enumerate(starts)}
    end = len(starts) - 1
    successors = []
    for block, stop in enumerate(starts[1:]):
        last = code[stop - 1]
        if last.name == "bra":
            jump = block_at[program.labels[last.label]]
            successors.append([jump] if last.guard < 0 else [jump, block + 1])
        else:
            ends = last.name in ("ret", "exit", "trap") and last.guard < 0
            successors.append([end if ends else block + 1])
    after = [2 ** (end + 1) - 1] * end + [1 << end]  # bit sets of post-dominators
    changed = True
    while changed:
        changed = False
        for block in reversed(range(end)):
            common = after[successors[block][0]] & after[successors[block][-1]] | 1 << block
            changed |= common != after[block]
            after[block] = common
    owner = {dominators: block for block, dominators in enumerate(after)}
    nearest = [owner.get(after[block] & ~(1 << block), end) for block in range(end)]
    return {starts[b + 1] - 1: -1 if n == end else starts[n] for b, n in enumerate(nearest)}


def _instruction(program: Program, text: str, source: str) -> Instruction:
    match = re.fullmatch(r"(?:@(!?)([%\w]+)\s+)?([\w.:]+)\s*(.*)", text, re.S)
    if match is None:
        raise SyntaxError(f"cannot read PTX statement {text!r}")
    negated, guard, opcode, operands = match.groups()
    op = Instruction(opcode, (), [], [], negated=bool(negated), source=source)
    if guard:
        op.guard = program.slot(guard)
    if op.name == "bra":
        op.label = operands
    elif op.name == "call" and "__internal_trig_reduction_slowpathd" in operands:
        # The quadrant comes back through a pointer, or in a struct with the angle.
        form = ".local retval0, param0, [param1]" if "param1" in operands else " retval0, retval0_8, param0"
        return _instruction(program, f"reduce_angle{form}", source)
    elif op.name == "call":
        op.opcode = "trap" if "__assertfail" in operands else "call"
    else:
        for operand in re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*", operands):
            operand = re.sub(r"\s", "", operand)
            if operand.startswith("["):
                operand, _, offset = operand[1:-1].partition("+")
                op.offsets.append(int(offset or "0", 0))
            tokens = re.split(r"[,|]", operand.strip("{}"))
            if any(token.startswith("!") for token in tokens):
                op.opcode = f"negated_operand.{opcode}"
            op.shape += (len(tokens),)
            op.slots += map(program.slot, tokens)
    return op


def _mark_local_accesses(program: Program) -> None:
    """A load or store that names no space is local if its address comes from `cvta.local`."""
    local: set[int] = set()
    for op in program.instructions:
        if op.opcode.startswith("cvta.local") or (op.name in ("add", "or", "mov") and local & set(op.slots[1:])):
            local.add(op.slots[0])
        elif op.name in ("ld", "st") and not re.search(r"\.(global|shared|local|param|const)", op.opcode):
            address = op.slots[op.shape[0] if op.name == "ld" else 0]
            if address in local:
                op.opcode = op.opcode.replace(".", ".local.", 1)


def _place_variables(program: Program, ptx: str, body: str) -> None:
    used = [m.groups() for m in VARIABLE.finditer(ptx) if m[4] in body]
    for extern, space, bits, name, count, values in sorted(used, key=lambda v: bool(v[0])):
        slot, item = program.slot(name), int(bits) // 8
        size = 0 if extern else -(-int(count or 1) * item // 16) * 16
        if space == "shared":
            program.constants[slot] = program.shared_size
            program.shared_size += size
        elif space == "local":
            program.constants[slot] = program.local_size
            program.local_size += size
        else:
            numbers = [_literal(v.strip()) or 0 for v in (values or "0").split(",")]
            data = b"".join((n % 256**item).to_bytes(item, "little") for n in numbers)
            program.tables[slot] = data.ljust(size, b"\0")


def _literal(token: str) -> int | None:
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,16}", token):
        return int(token[2:], 16)
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|\d+)U?", token):
        return int(token.rstrip("U"), 0)
    if re.fullmatch(r"-?\d+\.\d*", token):
        return int.from_bytes(struct.pack("<f", float(token)), "little")
    return FIXED.get(token)


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise SyntaxError("unbalanced braces")
