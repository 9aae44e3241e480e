import dataclasses

from tritonops.kernels.common.tuning_setting import setting


@dataclasses.dataclass(frozen=True)
class RoiTuning:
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
