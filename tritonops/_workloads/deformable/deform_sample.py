"""`deform_sample` beside the `grid_sample` steps that InternImage falls back on without its extension."""

from functools import partial

import torch

import tritonops
from tritonops._cases.deformable.deform_sample import sampled_layer, taps_with_grid_sample
from tritonops._workloads.workload import Race, Workload


def _layer(shape: tuple[int, ...], groups: int, softmax: bool, dtype: torch.dtype = torch.float32) -> Race:
    args = [arg.to(dtype) if torch.is_tensor(arg) else arg for arg in sampled_layer(shape, groups).values()]
    ours, peer = (partial(function, softmax=softmax) for function in (tritonops.deform_sample, taps_with_grid_sample))
    return Race(ours, peer, args, judge_in_float64=True)


_Layer = partial(Workload, "deform_sample", peer="grid_sample", compiled=True, wrt=(0, 1, 2))
WORKLOADS = (
    # With 16 channels to a sample, sorting the samples by cell is much of the reference's backward pass.
    _Layer(
        "InternImage-T",
        "DCNv3 on 2 x 50 x 84, 16 groups of 16",
        partial(_layer, (2, 50, 84, 256), 16, True),
        cpu_bound=3,
    ),
    _Layer(
        "FlashInternImage",
        "DCNv4 on 8 x 56 x 56, 4 groups of 32, float16",
        partial(_layer, (8, 56, 56, 128), 4, False, torch.float16),
    ),
)
