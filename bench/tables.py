"""A result as Markdown, for the terminal and for docs/performance.md."""

import collections
import re
import shlex
import statistics
from datetime import datetime

from tritonops.diagnostics.benchmark.results import Result, Row, Stage, Wrapper, fastest_peer
from tritonops.diagnostics.benchmark.tables import GPU_COLUMNS, figure, gpu_figures, milliseconds
from tritonops.diagnostics.rendering import as_markdown

TIMES = "\N{MULTIPLICATION SIGN}"
HEADLINES = (
    *((op, "forward") for op in ("nms", "batched_nms", "box_iou", "roi_align")),
    ("roi_align", "backward"),
    *(
        (op, "forward")
        for op in ("roi_pool", "deform_conv2d", "ms_deform_attn", "sigmoid_focal_loss", "marching_cubes")
    ),
)


def slug(result: Result) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", result["device"]["name"].lower()))


def file_name(result: Result) -> str:
    return f"{slug(result)}-{datetime.fromisoformat(result['date']):%Y%m%d-%H%M%S}.json"


def on_cpu(result: Result) -> bool:
    return result["device"]["type"] == "cpu"


def our_name(result: Result) -> str:
    return "NumPy reference" if on_cpu(result) else "Triton kernels"


def title(result: Result) -> str:
    name = result["device"]["name"]
    return f"The {our_name(result)} on " + (f"a CPU: {name}" if on_cpu(result) else name)


def section(result: Result, sweeps: bool = False, brief: bool = False) -> str:
    rows = [row for row in result["benchmarks"] if sweeps or not row["sweep"]]
    parts = [f"### {title(result)}", _origin(result)]
    if rows and brief:
        parts += [_workloads(_headline_rows(rows), on_cpu(result)), _spread(rows)]
    elif rows:
        parts += [_workloads(rows, on_cpu(result)), _absent_peers(result["benchmarks"])]
    if result["wrapper"]:
        parts.append(_wrapper(result["wrapper"], on_cpu(result)))
    return "\n\n".join(filter(None, parts))


def _ratios(rows: list[Row]) -> list[tuple[float, Row]]:
    """Of the rows that have a peer, ours at its worst first."""
    raced = ((row, found[1]) for row in rows if (found := fastest_peer(row)))
    ratios = ((peer["seconds"]["median"] / row["ours"]["seconds"]["median"], row) for row, peer in raced)
    return sorted(ratios, key=lambda pair: pair[0])


def _headline_rows(rows: list[Row]) -> list[Row]:
    """The first workload of each, each patch's largest step, and the workload on which ours does worst."""
    first = {(row["op"], row["direction"]): row for row in reversed(rows)}
    shown = [first[key] for key in HEADLINES if key in first]
    shown += {row["op"]: row for row in rows if row["op"].startswith("patch_")}.values()
    return shown + [row for _, row in _ratios(rows)[:1] if row not in shown]


def _spread(rows: list[Row]) -> str:
    if not (ratios := [ratio for ratio, _ in _ratios(rows)]):
        return ""
    low, middle, high = (figure(ratio) for ratio in (ratios[0], statistics.median(ratios), ratios[-1]))
    spread = f"runs from {low} to {high}, with a median of {middle}"
    return f"Over all {len(ratios)} workloads with a peer, the peer's time over ours {spread}."


def _origin(result: Result) -> str:
    shown = ["torch", "torchvision", *(["numpy"] if on_cpu(result) else ["triton", "cuda", "hip"])]
    versions = ", ".join(f"{name} {result['versions'][name]}" for name in shown if result["versions"].get(name))
    host, stage = result["host"], result["stages"].get("benchmarks")
    place = f"torch threads: {host['torch_threads']}" if on_cpu(result) else f"host {host['cpu']}"
    lines = [f"Measured on {result['date'][:10]} at commit {result['commit'] or 'unknown'}; {versions}; {place}."]
    if on_cpu(result):
        lines.insert(0, "**These are CPU timings. No Triton kernel ran, and they say nothing about a GPU.**")
    if stage and stage["selection"] not in ([], ["bench"]):
        lines.append(f"Run with `{shlex.join(stage['selection'])}`.")
    if not result["passed"]:
        outcomes = ", ".join(_outcome(name, stage) for name, stage in result["stages"].items())
        lines.append(f"**The run didn't pass:** {outcomes or 'no stage ended'}.")
    return "\n".join(lines)


def _outcome(name: str, stage: Stage) -> str:
    failed = [f"`{failure['test'].rpartition('::')[2]}`" for failure in stage["failures"]]
    named = ", ".join(failed[:3]) + (f" and {len(failed) - 3} more" if len(failed) > 3 else "")
    return f"{name} {stage['status']}" + (f" ({named})" if failed else "")


def _workloads(rows: list[Row], cpu: bool) -> str:
    header = ["Operator", "Workload", "Reference, ms" if cpu else "Kernel, ms", "Fastest peer", "Peer, ms", "Peer/ours"]
    header += ["Our time on one thread (bound)"] if cpu else GPU_COLUMNS
    table = as_markdown([header, *(_cells(row, cpu) for row in rows)], aligned=True)
    return table if cpu else f"{table}\n\nFigures in brackets are the fastest peer's."


def workload_cells(op: str, direction: str, model: str | None, size: str) -> list[str]:
    inputs = ", ".join(filter(None, [model, size.replace(" x ", f" {TIMES} ")]))
    return [f"`{op}`" + " backward" * (direction == "backward"), inputs]


def _cells(row: Row, cpu: bool) -> list[str]:
    ours, (name, peer) = row["ours"], fastest_peer(row) or ("-", None)
    cells = [
        *workload_cells(row["op"], row["direction"], row["model"], row["size"]),
        milliseconds(ours) if row["passed"] else "**failed**",
        name,
        milliseconds(peer),
        figure(peer["seconds"]["median"] / ours["seconds"]["median"]) if peer else "-",
    ]
    if cpu:
        bound = row["cpu_bound"]
        return [*cells, f"{figure(bound['ratio'])}{TIMES} the peer's ({bound['bound']:g}{TIMES})" if bound else "-"]
    own = gpu_figures({**ours, "launches": row["launches"]})
    return cells + ([f"{a} ({b})" for a, b in zip(own, gpu_figures(peer), strict=True)] if peer else own)


def _absent_peers(rows: list[Row]) -> str:
    absent = collections.defaultdict(list)
    for row in rows:
        for peer in row["peers"]:
            if not peer["cost"]:
                absent[peer["name"], peer["status"]].append(f"`{row['op']}`")
    cells = [[name, status, ", ".join(dict.fromkeys(ops))] for (name, status), ops in absent.items()]
    return as_markdown([["Peer not timed", "Why", "In workloads of"], *cells], aligned=True) if cells else ""


def _wrapper(wrapper: Wrapper, cpu: bool) -> str:
    header = [
        "Host time of a call, µs",
        "Empty `custom_op`",
        "Our wrapper",
        f"Added (bound {wrapper['bound'] * 1e6:g})",
    ]
    cells = [
        [name, *(f"{s * 1e6:.1f}" for s in (call["custom_op"], call["wrapper"], call["wrapper"] - call["custom_op"]))]
        for name, call in wrapper["calls"].items()
    ]
    lines = ["These calls take the kernel route on CPU tensors, which leaves out the switch of device."] if cpu else []
    if checks := sorted(wrapper["checks"].items(), key=lambda item: item[1]):
        low, middle, high = (f"{checks[i][1] * 1e6:.1f} µs (`{checks[i][0]}`)" for i in (0, len(checks) // 2, -1))
        lines.append(f"Checking and preparing arguments adds {low} to {high}, with a median of {middle}.")
    return "\n".join([as_markdown([header, *cells], aligned=True), "", *lines]).rstrip()
