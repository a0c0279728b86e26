"""A real classifier that takes no time: it names the colour that an image is closest to."""

from typing import ClassVar

import torch

COLOURS = {
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "cyan": (0, 255, 255),
    "magenta": (255, 0, 255),
    "black": (0, 0, 0),
    "white": (255, 255, 255),
}


class NearestColour(torch.nn.Module):
    labels = tuple(COLOURS)
    recipe: ClassVar = {}  # ImageNet's

    def __init__(self):
        super().__init__()
        mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
        self.register_buffer("colours", (torch.tensor([*COLOURS.values()]) / 255 - mean) / std)

    def forward(self, images):
        return -(images.mean((2, 3))[:, None] - self.colours).square().sum(2)
