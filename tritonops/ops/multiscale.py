"""RoIAlign on a feature pyramid, where a RoI's area chooses its level."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from tritonops._core.checks import check_one_device, checked_float, checked_int, checked_items
from tritonops.ops._rois import check_pooled_features, checked_output_size, checked_rois, checked_scale, is_pooled_map
from tritonops.ops.roi_align import checked_sampling, pyramid_roi_align

MAX_LEVELS = 16
SEQUENCES = (list, tuple)


def multiscale_roi_align(
    features: Sequence[Tensor],
    rois: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> Tensor:
    """`roi_align` on the pyramid level that suits each RoI. It takes one pass and no host sync.

    A map of scale `2 ** -k` is level `k`. A RoI goes to the level that is nearest to
    `floor(canonical_level + log2(sqrt(area) / canonical_scale) + 1e-6)`.

    Args:
        features: Maps [N, C, H, W] from fine to coarse, with the same N and C.
        rois: [K, 5] as (image index, x1, y1, x2, y2), or a list with one [L, 4] tensor per image.
        output_size: The number of bins, as (height, width) or one number for both.
        scales: For each map, the factor from the RoIs' coordinates to its own. Each is half the one before.
        sampling_ratio: As in `roi_align`.
        aligned: As in `roi_align`.
        canonical_scale: The side of the smallest square RoI that goes to `canonical_level`.
        canonical_level: See above.

    Returns:
        [K, C, height, width] with the type of the first map. Differentiable in every map.
    """
    _check_pyramid("features", features)
    rois = checked_rois("rois", rois, features[0].shape[0])
    _check_devices(("features", "rois"), features, rois)
    factors = _checked_scales(scales, len(features))
    split_area = _split_area(factors[0], canonical_scale, canonical_level)
    bins, sampling = checked_output_size(output_size), checked_sampling(sampling_ratio, aligned)
    return pyramid_roi_align(list(features), rois, *bins, factors, split_area, *sampling)


class MultiScaleRoIAlign(nn.Module):
    """`multiscale_roi_align` of the maps called `featmap_names`, with scales inferred from the images' sizes.

    The first call infers each scale as the power of two nearest to the map's height over the tallest image's, and keeps
    them in `scales`. `image_shapes` holds each image's `(height, width)`, in a list, an array or a tensor. Under
    `torch.compile(fullgraph=True)`, pass a list.

    If maps share a scale, as in torchvision's MobileNet FPN backbones, the pyramid spans fewer levels than it has maps.
    As in torchvision, the last maps then get no RoIs and a gradient of zeros.
    """

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: int | Sequence[int],
        sampling_ratio: int,
        *,
        canonical_scale: float = 224,
        canonical_level: int = 4,
    ) -> None:
        super().__init__()
        _check_names(featmap_names)
        self.featmap_names = featmap_names
        self.output_size = checked_output_size(output_size)
        self.sampling_ratio = sampling_ratio
        self.canonical_scale = canonical_scale
        self.canonical_level = canonical_level
        self.scales: list[float] | None = None

    def forward(
        self, x: Mapping[str, Tensor], boxes: Sequence[Tensor], image_shapes: Sequence[Sequence[float]] | Tensor
    ) -> Tensor:
        """Pools one [L, 4] tensor of boxes per image into [K, C, height, width].

        Args:
            x: Named maps [N, C, H, W], from fine to coarse.
            boxes: In the images' coordinates.
            image_shapes: Each image's (height, width). The first call infers `scales` from them, and keeps those.
        """
        # This also runs as the method of torchvision's class, so it may use only the attributes which that has.
        _check_names(self.featmap_names)
        if not isinstance(x, Mapping):
            raise TypeError(f"x must be a dict of feature maps, got {type(x).__name__}")
        features = [level for name, level in x.items() if name in self.featmap_names]
        if not features:
            raise ValueError(f"x must have a map named in featmap_names {self.featmap_names}, got {list(x)}")
        _check_pyramid("x", features)
        rois = checked_rois("boxes", boxes, features[0].shape[0])
        _check_devices(("x", "boxes"), features, rois)
        if self.scales is None:
            self.scales = _inferred_scales(features, image_shapes)
        if len(self.scales) != len(features):
            raise ValueError(f"x must have {len(self.scales)} of the named maps as before, got {len(features)}")
        split_area = _split_area(self.scales[0], self.canonical_scale, self.canonical_level)
        # If two maps have one scale, the pyramid spans fewer levels than it has maps, and its last ones go unused.
        used = _level_of(self.scales[-1]) - _level_of(self.scales[0]) + 1
        bins, sampling = checked_output_size(self.output_size), checked_sampling(self.sampling_ratio, False)
        return pyramid_roi_align(features, rois, *bins, self.scales[:used], split_area, *sampling)

    def extra_repr(self) -> str:
        return (
            f"featmap_names={self.featmap_names}, output_size={self.output_size}, sampling_ratio={self.sampling_ratio}"
        )


def _check_names(names: Any) -> None:
    if not isinstance(names, Collection):
        raise TypeError(f"featmap_names must be a list of names, got {type(names).__name__}")


def _check_pyramid(name: str, features: Any) -> None:
    if not isinstance(features, SEQUENCES):
        raise TypeError(f"{name} must be a list of [N, C, H, W] tensors, got {type(features).__name__}")
    if not 1 <= len(features) <= MAX_LEVELS:
        raise ValueError(f"{name} must hold 1 to {MAX_LEVELS} maps, got {len(features)}")
    images = channels = 0
    for index, level in enumerate(features):
        if not is_pooled_map(level):
            check_pooled_features(f"{name}[{index}]", level)
        shape = level.shape
        if index == 0:
            images, channels, _, _ = shape
        elif shape[0] != images or shape[1] != channels:
            raise ValueError(
                f"the maps in {name} must agree in images and channels, "
                f"got shapes {list(features[0].shape)} and {list(level.shape)}"
            )


def _check_devices(names: tuple[str, str], features: Sequence[Tensor], rois: Tensor) -> None:
    device = rois.device
    for level in features:
        if level.device != device:
            check_one_device(names, (features, rois))


def _checked_scales(scales: Any, levels: int) -> list[float]:
    factors = list(scales) if isinstance(scales, SEQUENCES) else checked_items("scales", scales)
    halve = True
    for level, scale in enumerate(factors):
        factors[level] = factor = checked_scale("scales", scale)
        halve = halve and factor * 2**level == factors[0]
    if len(factors) != levels:
        raise ValueError(f"scales must have one number for each of the {levels} maps, got {len(factors)}")
    if factors[0] == 0 or not halve:
        raise ValueError(f"scales must be positive, each half the one before, got {factors}")
    return factors


def _level_of(scale: float) -> int:
    return round(-math.log2(scale))


def _split_area(first_scale: float, canonical_scale: Any, canonical_level: Any) -> float:
    """The area from which a RoI leaves the first map. Comparing with it spares both routes a logarithm."""
    side = checked_float("canonical_scale", canonical_scale, 1e-9, 1e9)
    level = checked_int("canonical_level", canonical_level, None)
    if abs(level) > 32:
        raise ValueError(f"canonical_level must be in [-32, 32], got {level}")
    return (side * 2 ** (_level_of(first_scale) + 1 - level - 1e-6)) ** 2


def _inferred_scales(features: Sequence[Tensor], image_shapes: Any) -> list[float]:
    """The power of two nearest to each map's height over the tallest image's."""
    image_heights = [_checked_height(shape) for shape in checked_items("image_shapes", image_shapes)]
    if not image_heights:
        raise ValueError("image_shapes must hold the (height, width) of each image, got none")
    tallest, heights = max(image_heights), [level.shape[2] for level in features]
    if heights[-1] == 0 or any(fine < coarse for fine, coarse in itertools.pairwise(heights)):
        raise ValueError(f"x must hold non-empty maps from fine to coarse, got the heights {heights}")
    return [2.0 ** -_level_of(height / tallest) for height in heights]


def _checked_height(shape: Any) -> float:
    if not (isinstance(shape, list | tuple) or getattr(shape, "ndim", 0) > 0) or len(shape) != 2:
        raise ValueError(f"image_shapes must hold the (height, width) of each image, got the item {shape!r}")
    height, _width = [checked_float("image_shapes", side, 1, 2.0**63) for side in shape]
    return height
