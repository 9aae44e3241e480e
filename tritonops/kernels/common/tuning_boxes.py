import dataclasses

from tritonops.kernels.common.tuning_setting import setting


@dataclasses.dataclass(frozen=True, eq=False)
class BoxTuning:
    pass
