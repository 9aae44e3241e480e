"""MMCV's multi-scale deformable attention."""

from torch import Tensor

from tritonops.ops.attention import ms_deform_attn


class MultiScaleDeformableAttnFunction:
    """Stands for MMCV's autograd function of this name, which is only ever used through `apply`."""

    @staticmethod
    def apply(
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int | Tensor,
    ) -> Tensor:
        """`tritonops.ms_deform_attn`. `im2col_step` is ignored: in MMCV it only sets the images that a launch takes."""
        return ms_deform_attn(
            value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
        )
