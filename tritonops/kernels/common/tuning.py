"""Tile sizes, threads and crossovers, for the GPU at hand. No setting changes a discrete result.

The defaults come from a cost model of an H100. `make tune` times the alternatives on a real GPU, and prints
a value for the environment variable `TRITONOPS_TUNING`, which is a JSON object of settings to override.

Programs are sized in threads, not warps, so a thread has the same work where a warp has 64 lanes.
"""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import triton
from triton.runtime import driver


def setting(default: int, *others: int) -> Any:
    """A field that may be overridden, with all the values that its kernels work with."""
    return dataclasses.field(default=default, metadata={"choices": tuple(sorted({default, *others}))})


@dataclasses.dataclass(frozen=True, eq=False)
class Tuning:
    """A setting starts with the name of its operator. It is compared by identity, which keeps it a quick key."""

    lanes: int = 32  # of a warp
    processors: int = 132  # streaming multiprocessors, or compute units

    nms_one_launch_boxes: int = setting(256, 0, 64, 128)  # up to this many, one program does everything
    nms_counted_pairs: int = setting(2**28, 0, 2**24, 2**25, 2**26, 2**27, 2**29)  # past this, `torch.sort` ranks
    nms_columns: int = setting(256, 128, 512)  # the candidates of a program that compares
    nms_threads: int = setting(64, 32, 128)
    nms_window_tiles: int = setting(10, 1, 4, 6, 8, 12, 16)  # one program reads a window's whole triangle
    nms_swept_pairs: int = setting(2**21 + 2**20, 0, 2**20, 2**23)  # the most that a small limit leaves to one program
    nms_segmented_tiles: int = setting(9, 1, 5, 17, 33)  # from this many on, classes are resolved side by side
    soft_nms_block: int = setting(1024, 512, 2048)
    soft_nms_bucketed_boxes: int = setting(128, 1, 64, 256, 1024)  # from this many on, classes decay side by side

    # `channels` are those of one program. A tile with more than a `part_load` of work, counted in bins, is split.
    roi_align_channels: int = setting(64, 32, 128)
    roi_align_threads: int = setting(128, 256)
    roi_align_backward_channels: int = setting(32, 16)
    roi_align_backward_part_load: int = setting(384, 192, 768)
    roi_pool_threads: int = setting(128, 256)
    roi_pool_backward_channels: int = setting(128, 32, 64)
    roi_pool_backward_part_load: int = setting(192, 96, 384)
    roi_align_rotated_channels: int = setting(64, 32, 128)
    roi_align_rotated_backward_channels: int = setting(128, 32, 64)
    roi_align_rotated_backward_part_load: int = setting(192, 96, 384)
    ps_roi_threads: int = setting(128, 256)
    ps_roi_backward_part_load: int = setting(32, 16, 64)

    box_iou_rows: int = setting(8, 4, 16)  # of one warp's tile
    box_iou_columns: int = setting(128, 64, 256)
    match_boxes_anchors: int = setting(128, 64, 256)  # of one warp
    sigmoid_focal_loss_logits: int = setting(1024, 512, 2048, 4096)  # of a program
    paste_masks_threads: int = setting(256, 128, 512)
    ms_deform_attn_threads: int = setting(128, 64, 256)  # and as many samples at once, also in `deform_sample`
    deform_conv2d_samples: int = setting(32, 16, 64)  # of a program
    deform_conv2d_channels: int = setting(32, 16, 64)  # that it reads at once
    deform_conv2d_backward_cells: int = setting(16, 8, 32)  # of a program that gathers
    deform_conv2d_backward_crowd: int = setting(32, 64, 128)

    @classmethod
    def of_device(cls, lanes: int, processors: int) -> "Tuning":
        # Counting keeps every processor busy, while a sort of this size mostly waits for its launches.
        counted_pairs = min(2**20 << processors.bit_length(), 2**29)
        return cls(lanes=lanes, processors=processors, nms_counted_pairs=counted_pairs)


SETTINGS = {field.name: field.metadata["choices"] for field in dataclasses.fields(Tuning) if field.metadata}


def _checked(name: str, settings: Any) -> Mapping[str, int]:
    if not isinstance(settings, dict):
        raise ValueError(f"{name} must be a JSON object, got {settings!r}")
    for key, value in settings.items():
        if key not in SETTINGS:
            raise ValueError(f"{name} has no setting {key!r}; there are {', '.join(SETTINGS)}")
        if type(value) is not int or value not in SETTINGS[key]:
            raise ValueError(f"{name}: {key} must be one of {SETTINGS[key]}, got {value!r}")
    return settings


def _from_environment() -> Mapping[str, int]:
    try:
        return _checked("TRITONOPS_TUNING", json.loads(os.environ.get("TRITONOPS_TUNING") or "{}"))
    except json.JSONDecodeError as error:
        raise ValueError(f"TRITONOPS_TUNING must be a JSON object ({error})") from None


_overrides = [_from_environment()]
_INTERPRETED = triton.knobs.runtime.interpret


def tuning() -> Tuning:
    """For the current device."""
    return _tuning_of(None if _INTERPRETED else driver.active.get_current_device())


@functools.cache
def _tuning_of(device: int | None) -> Tuning:
    if device is None:
        return Tuning(**_overrides[-1])
    processors = driver.active.utils.get_device_properties(device)["multiprocessor_count"]
    defaults = Tuning.of_device(driver.active.get_current_target().warp_size, processors)
    return dataclasses.replace(defaults, **_overrides[-1])


@contextlib.contextmanager
def overridden(**settings: int) -> Iterator[None]:
    """Inside, these settings hold, in every thread."""
    _overrides.append({**_overrides[-1], **_checked("tuning", settings)})
    _tuning_of.cache_clear()
    try:
        yield
    finally:
        _overrides.pop()
        _tuning_of.cache_clear()
