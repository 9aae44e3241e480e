import dataclasses

from tritonops.kernels.common.tuning_setting import setting


@dataclasses.dataclass(frozen=True, eq=False)
class BoxTuning:
    box_iou_rows: int = setting(8, 4, 16)  # of one warp's tile
    box_iou_columns: int = setting(128, 64, 256)
    match_boxes_anchors: int = setting(128, 64, 256)  # of one warp
    sigmoid_focal_loss_logits: int = setting(1024, 512, 2048, 4096)  # of a program
    paste_masks_threads: int = setting(256, 128, 512)
    ms_deform_attn_samples: int = setting(32, 16, 64)  # that one warp reads at once
    ms_deform_attn_backward_crowd: int = setting(64, 32, 128, 256)  # this many samples on one spot are summed in pieces
    deform_conv2d_samples: int = setting(32, 16, 64)  # of a program
    deform_conv2d_channels: int = setting(32, 16, 64)  # that it reads at once
    deform_conv2d_backward_cells: int = setting(16, 8, 32)  # of a program that gathers
    deform_conv2d_backward_crowd: int = setting(32, 64, 128)
