"""The `.npz` file that holds one mismatch. `docs/guides/verify.md` describes the format."""

import datetime
import json
import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._core.bridge import to_numpy
from tritonops._core.tensors import ALIGNMENT, span
from tritonops._core.wrapper import OPERATORS
from tritonops.diagnostics import machine
from tritonops.diagnostics.calls import Call
from tritonops.diagnostics.verify.shapes import check_shapes

FORMAT, FORMAT_VERSION = "tritonops-mismatch", 3
_SAMPLES = {"samples": "sampling_ratio"}
_RENAMED_IN_2 = {
    "combined_nms": {"per_class": "max_per_class", "total": "max_output"},
    "multi_proposal": {"threshold": "iou_threshold"},
    "ps_roi": _SAMPLES,
    "ps_roi_backward": _SAMPLES,
    "ps_roi_trans_backward": _SAMPLES,
    "roi_pool": {"rows": "bins_y", "columns": "bins_x"},
    "rpn_proposals": {"nms_threshold": "iou_threshold"},
    "soft_nms": {"min_score": "score_threshold", "tensorflow": "strict_threshold"},
    "yolo_detections": {"conf_threshold": "score_threshold", "limit": "max_output"},
}


@dataclass(frozen=True)
class Mismatch:
    call: Call
    kernel: list[Tensor]
    reference: list[Tensor]
    message: str
    machine: dict[str, Any]
    deterministic: bool  # whether torch.use_deterministic_algorithms was on


def save(mismatch: Mismatch, directory: Path) -> Path:
    """Writes a new file in `directory`, which appears whole or not at all."""
    arrays: dict[str, Any] = {}
    now = datetime.datetime.now(datetime.timezone.utc)
    meta = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "date": now.isoformat(timespec="seconds"),
        "operator": mismatch.call.name,
        "arguments": {name: _encode(v, f"arguments.{name}", arrays) for name, v in mismatch.call.arguments.items()},
        "kernel": _encode(mismatch.kernel, "kernel", arrays),
        "reference": _encode(mismatch.reference, "reference", arrays),
        "message": mismatch.message,
        "machine": mismatch.machine,
        "deterministic": mismatch.deterministic,
    }
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{mismatch.call.name}-{now:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}.npz"
    unfinished = path.with_name(f".{path.name}.part")
    try:
        with unfinished.open("wb") as file:
            np.savez(file, meta=json.dumps(meta), **arrays)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    return path


def load(path: Path) -> Mismatch:
    """Raises `ValueError` for a file that is foreign, damaged or too new, and `OSError` for one that can't be read."""
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            raise ValueError(f"{path} is not a tritonops mismatch file: it is not an .npz archive")
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as archive:
                meta = _meta(archive)
                if meta and meta["format_version"] in range(1, FORMAT_VERSION):
                    arguments = migrated(meta["operator"], meta["arguments"], meta["format_version"])
                    meta |= {"format_version": FORMAT_VERSION, "arguments": arguments}
                if meta and meta["format_version"] == FORMAT_VERSION and meta["operator"] in OPERATORS:
                    return _mismatch(meta, archive)
        except Exception as error:  # NumPy, zipfile and torch have no common type for damage
            raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from None
    if not meta:
        raise ValueError(f"{path} is not a tritonops mismatch file: it has no `meta` entry of format {FORMAT!r}")
    if meta["format_version"] != FORMAT_VERSION:
        found = f"has format version {meta['format_version']!r}, and this release reads up to {FORMAT_VERSION}"
    else:
        found = f"holds a call of {meta['operator']!r}, which this release doesn't have"
    raise ValueError(f"{path} {found}: upgrade tritonops")


def migrated(operator: str, arguments: dict[str, Any], version: int) -> dict[str, Any]:
    """The arguments that an earlier format `version` saved, as the operator takes them now."""
    for step in (_from_version_1, _from_version_2)[version - 1 :]:
        arguments = step(operator, arguments)
    return arguments


def _from_version_2(operator: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return arguments | {"small_side": arguments["min_side"]} if operator == "task_aligned_assign" else arguments


def _from_version_1(operator: str, arguments: dict[str, Any]) -> dict[str, Any]:
    upgraded = {_RENAMED_IN_2.get(operator, {}).get(name, name): value for name, value in arguments.items()}
    if operator == "nms":
        corners = upgraded.pop("corners")
        upgraded |= {"inclusive": corners == "inclusive", "unordered": corners == "unordered"}
    if operator == "soft_nms":
        upgraded["unordered"] = arguments["tensorflow"]
    if operator == "yolo_detections":
        upgraded["rotated"] = False
    return upgraded


def _meta(archive: Any) -> dict[str, Any] | None:
    try:
        meta = json.loads(str(archive["meta"]))
    except (KeyError, ValueError):  # absent, pickled or not JSON
        return None
    return meta if isinstance(meta, dict) and meta.get("format") == FORMAT else None


def _mismatch(meta: dict[str, Any], archive: Any) -> Mismatch:
    arguments = {name: _decode(meta["arguments"][name], archive) for name in OPERATORS[meta["operator"]].parameters}
    kernel, reference = _decode(meta["kernel"], archive), _decode(meta["reference"], archive)
    call = Call(meta["operator"], arguments)
    check_shapes(call)
    machine.summary(meta["machine"])  # so that damage there shows here
    return Mismatch(call, kernel, reference, meta["message"], meta["machine"], bool(meta["deterministic"]))


def _encode(value: Any, key: str, arrays: dict[str, Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_encode(item, f"{key}.{place}", arrays) for place, item in enumerate(value)]
    if not isinstance(value, Tensor):
        return value
    arrays[key] = to_numpy(value)
    dtype, offset = str(value.dtype).removeprefix("torch."), value.storage_offset() % ALIGNMENT
    return {"array": key, "dtype": dtype, "strides": value.stride(), "offset": offset}


def _decode(value: Any, archive: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    values, strides, offset = torch.from_numpy(archive[value["array"]]), value["strides"], value["offset"]
    storage = torch.zeros(offset + span(values.shape, strides), dtype=getattr(torch, value["dtype"]), device="cpu")
    tensor = storage.as_strided(values.shape, strides, offset)
    once = tuple(slice(0, 1) if step == 0 else slice(None) for step in strides)  # torch writes no element twice
    tensor[once] = values[once]
    return tensor
