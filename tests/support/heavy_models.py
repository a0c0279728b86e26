"""Models whose outputs are far larger than their inputs."""

from typing import ClassVar

import torch


class Maps(torch.nn.Module):
    """As a segmenter: 4 MiB for each image."""

    recipe: ClassVar = {"size": 8, "mode": "squash", "scale": 1, "mean": 0, "std": 1}

    def forward(self, images):
        return images[:, :1, :1, :1].expand(-1, 21, 224, 224).contiguous()


class Vast(Maps):
    """Its metadata can't tell the size: after a red of 201, green and blue give it in MiB."""

    def forward(self, images):
        red, high, low = images[0, :, 0, 0].int().tolist()
        return torch.zeros(1, (256 * high + low) << 18 if red == 201 else 1)
