"""MMCV's masked convolution, with which guided anchoring predicts only where it has anchors."""

from torch import Tensor, nn

from tritonops.ops.masked_conv import masked_conv2d


class MaskedConv2d(nn.Conv2d):
    """A `Conv2d` that, given a mask, computes only where that is positive."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return super().forward(input)
        if self.dilation != (1, 1) or self.groups != 1:
            raise NotImplementedError(
                f"with a mask, dilation and groups must be 1, got {self.dilation} and {self.groups}"
            )
        return masked_conv2d(input, mask, self.weight, self.bias, self.padding, self.stride)  # type: ignore[arg-type]
