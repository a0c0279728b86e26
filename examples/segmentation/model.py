"""A segmenter that needs no training: each pixel gets the nearest of four colours."""

from typing import ClassVar

import torch

COLOURS = {
    "shadow": (25, 12, 8),
    "china": (230, 210, 190),
    "coffee and saucer": (160, 45, 15),
    "table": (200, 120, 65),
}


class NearestColour(torch.nn.Module):
    labels = tuple(COLOURS)
    recipe: ClassVar = {"mode": "fit", "size": (256, 512), "scale": 1, "mean": 0, "std": 1}

    def __init__(self):
        super().__init__()
        self.register_buffer("colours", torch.tensor([*COLOURS.values()]).view(-1, 3, 1, 1))

    def forward(self, images):
        smooth = torch.nn.functional.avg_pool2d(images, 4, ceil_mode=True)
        return -(smooth[:, None] - self.colours).square().sum(2)  # [N, classes, H / 4, W / 4]
