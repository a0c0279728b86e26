"""A faster RoIAlign for channels-last feature maps, as weighted sums of whole pixel vectors.

torchvision's kernel loops over the channels, and takes a tenth of Faster R-CNN's time on OpenVINO.
"""

from typing import Any

import torch
from torch.nn.functional import embedding_bag
from torchvision.ops import MultiScaleRoIAlign


class BoxPooling(torch.nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original
        self.training = False

    @staticmethod
    def can_replace(module: Any) -> bool:
        """With a ratio of 0 or less, each box has its own number of samples."""
        return type(module) is MultiScaleRoIAlign and module.sampling_ratio > 0

    def forward(
        self, features: dict[str, torch.Tensor], boxes: list[torch.Tensor], sizes: Any
    ) -> Any:
        pool = self.original
        if pool.map_levels is None:  # its first call finds the maps' scales
            return pool(features, boxes, sizes)
        maps = [each for name, each in features.items() if name in pool.featmap_names]
        images = torch.repeat_interleave(torch.tensor([len(each) for each in boxes]))
        corners = torch.cat(boxes)
        levels = pool.map_levels(boxes) if len(maps) > 1 else torch.zeros_like(images)
        pooled = corners.new_zeros(len(corners), *pool.output_size, maps[0].shape[1])
        for level, (each, scale) in enumerate(zip(maps, pool.scales, strict=True)):
            if (own := levels == level).any():
                pooled[own] = self._pooled(each, images[own], corners[own] * scale)
        return pooled.permute(0, 3, 1, 2)

    def _pooled(
        self, maps: torch.Tensor, images: torch.Tensor, boxes: torch.Tensor
    ) -> torch.Tensor:
        _, channels, height, width = maps.shape
        (down, across), ratio = self.original.output_size, self.original.sampling_ratio
        ys, y_shares = _samples(boxes[:, 1], boxes[:, 3], down, ratio, height)
        xs, x_shares = _samples(boxes[:, 0], boxes[:, 2], across, ratio, width)
        lines = (images[:, None, None] * height + ys) * width
        indexes = lines[:, :, None, :, None] + xs[:, None, :, None, :]
        shares = y_shares[:, :, None, :, None] * x_shares[:, None, :, None, :]
        pixels = maps.permute(0, 2, 3, 1).reshape(-1, channels)
        bags = -1, (2 * ratio) ** 2
        sums = embedding_bag(
            indexes.reshape(bags), pixels, mode="sum", per_sample_weights=shares.reshape(bags)
        )
        return sums.view(-1, down, across, channels)


def _samples(
    start: torch.Tensor, end: torch.Tensor, bins: int, ratio: int, size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Along one axis, for each box and bin: the pixels that it reads, and the share of each."""
    steps = (torch.arange(bins * ratio).view(bins, ratio) + 0.5) / (bins * ratio)
    at = start[:, None, None] + (end - start).clamp(min=1)[:, None, None] * steps
    share = ((at >= -1) & (at <= size)) / ratio
    at = at.clamp(0, size - 1)
    before, beyond = at.long(), at.frac()
    pixels = torch.cat([before, (before + 1).clamp(max=size - 1)], 2)
    return pixels, torch.cat([(1 - beyond) * share, beyond * share], 2)
