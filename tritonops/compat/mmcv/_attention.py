"""MMCV's multi-scale deformable attention."""

from torch import Tensor

from tritonops.ops.attention import checked_attention, strict_ms_deform_attn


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
        """`tritonops.ms_deform_attn`, but as in MMCV a sample that isn't finite, or lies at exactly -1, is skipped.

        `im2col_step` is ignored: in MMCV it only sets the images that a launch takes.
        """
        levels = value_spatial_shapes, value_level_start_index
        return strict_ms_deform_attn(*checked_attention(value, *levels, sampling_locations, attention_weights))
