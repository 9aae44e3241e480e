import dataclasses

from tritonops.kernels.common.tuning_setting import setting


@dataclasses.dataclass(frozen=True)
class BoxTuning:
    pass
