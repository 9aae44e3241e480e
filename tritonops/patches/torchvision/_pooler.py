"""Whether our `MultiScaleRoIAlign.forward` can run as the method of torchvision's class."""

import math
from typing import Any

from torchvision.ops import poolers


def has_standard_levels(self: Any, *_: Any, **__: Any) -> bool:
    mapper = self.map_levels
    if mapper is None:
        return True
    if type(mapper) is not poolers.LevelMapper or self.scales is None:
        return False
    ends = [round(-math.log2(scale)) for scale in (self.scales[0], self.scales[-1])]
    return [mapper.k_min, mapper.k_max, mapper.s0, mapper.lvl0] == [*ends, self.canonical_scale, self.canonical_level]
