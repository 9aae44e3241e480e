"""MMCV's content-aware upsampling."""

from torch import Tensor, nn

from tritonops._core.checks import checked_int
from tritonops.ops.carafe import MAX_FACTOR, carafe, checked_options, checked_side


class CARAFE(nn.Module):
    """`carafe` as a module."""

    def __init__(self, kernel_size: int, group_size: int, scale_factor: int) -> None:
        super().__init__()
        self.kernel_size, self.group_size, self.scale_factor = checked_options(kernel_size, group_size, scale_factor)

    def forward(self, features: Tensor, masks: Tensor) -> Tensor:
        return carafe(features, masks, self.kernel_size, self.group_size, self.scale_factor)


class CARAFENaive(CARAFE):
    """The same, under MMCV's other name."""


class CARAFEPack(nn.Module):
    """Predicts the masks from the map that it upsamples. They start nearly uniform."""

    def __init__(
        self,
        channels: int,
        scale_factor: int,
        up_kernel: int = 5,
        up_group: int = 1,
        encoder_kernel: int = 3,
        encoder_dilation: int = 1,
        compressed_channels: int = 64,
    ) -> None:
        super().__init__()
        scale_factor = checked_int("scale_factor", scale_factor, 1, MAX_FACTOR)
        up_kernel, up_group = checked_side("up_kernel", up_kernel), checked_int("up_group", up_group, 1)
        if checked_int("channels", channels, 1) % up_group:
            raise ValueError(f"up_group must divide the {channels} channels, got {up_group}")
        encoder_dilation = checked_int("encoder_dilation", encoder_dilation, 1)
        reach = (checked_int("encoder_kernel", encoder_kernel, 1) - 1) * encoder_dilation
        if reach % 2:  # no padding would keep the map's size
            raise ValueError(f"encoder_kernel must be odd unless encoder_dilation is even, got {encoder_kernel}")
        self.channels, self.compressed_channels = channels, compressed_channels
        self.scale_factor, self.up_kernel, self.up_group = scale_factor, up_kernel, up_group
        self.encoder_kernel, self.encoder_dilation = encoder_kernel, encoder_dilation
        logits, padding = up_group * (up_kernel * scale_factor) ** 2, reach // 2
        self.channel_compressor = nn.Conv2d(channels, compressed_channels, 1)
        self.content_encoder = nn.Conv2d(compressed_channels, logits, encoder_kernel, 1, padding, encoder_dilation)
        self.init_weights()

    def init_weights(self) -> None:
        nn.init.xavier_uniform_(self.channel_compressor.weight)
        nn.init.normal_(self.content_encoder.weight, std=0.001)
        for layer in self.channel_compressor, self.content_encoder:
            assert layer.bias is not None
            nn.init.zeros_(layer.bias)

    def kernel_normalizer(self, mask: Tensor) -> Tensor:
        """From the encoder's logits to masks that each sum to 1."""
        scale = self.scale_factor
        weights = mask.unflatten(1, (-1, self.up_kernel**2, scale, scale)).softmax(2, dtype=mask.dtype)
        # `pixel_shuffle`, written out because on the CPU its backward fails for an empty batch.
        return weights.permute(0, 1, 2, 5, 3, 6, 4).contiguous().flatten(5, 6).flatten(3, 4).flatten(1, 2)

    def feature_reassemble(self, x: Tensor, mask: Tensor) -> Tensor:
        return carafe(x, mask, self.up_kernel, self.up_group, self.scale_factor)

    def forward(self, x: Tensor) -> Tensor:
        return self.feature_reassemble(x, self.kernel_normalizer(self.content_encoder(self.channel_compressor(x))))
