"""A model for each task that is right without training, on photos of coloured squares."""

import numpy as np
import torch
from PIL import Image
from torch import nn

COLOURS = ("red", "green", "blue")
CELLS, CELL = 4, 16
SIDE = CELLS * CELL


def write_squares(file, seed):
    """Returns each square's colour, and its box as COCO writes it."""
    random = np.random.default_rng(seed)
    pixels, squares = random.integers(0, 30, (SIDE, SIDE, 3), np.uint8), []
    for cell in random.choice(CELLS**2, 3, replace=False).tolist():
        top, left, colour = cell // CELLS * CELL, cell % CELLS * CELL, int(random.integers(3))
        pixels[top : top + CELL, left : left + CELL, colour] = random.integers(200, 256)
        squares.append((COLOURS[colour], [left, top, CELL, CELL]))
    Image.fromarray(pixels).save(file)
    return squares


class _Cells(nn.Module):
    """Gives each colour's logit in each cell."""

    def __init__(self):
        super().__init__()
        self.recipe = {"size": SIDE, "mode": "squash", "mean": 0, "std": 1}
        self.cells = nn.Conv2d(3, 3, CELL, CELL)
        self.cells.weight.data = torch.eye(3)[..., None, None].repeat(1, 1, CELL, CELL) / 32
        self.cells.bias.data.fill_(-4)


class Detector(_Cells):
    """In YOLOv8's layout, where one tensor holds both pixels and chances."""

    labels = COLOURS

    def forward(self, images):
        centres = (torch.arange(CELLS) + 0.5) * CELL
        sizes = torch.full((2, CELLS, CELLS), CELL)
        boxes = torch.cat([torch.stack(torch.meshgrid(centres, centres, indexing="xy")), sizes])
        chances = self.cells(images).sigmoid()
        return torch.cat([boxes + chances[:, :1] / 100, chances], 1).flatten(2)


class Segmenter(_Cells):
    labels = ("background", *COLOURS)

    def forward(self, images):
        return nn.functional.pad(self.cells(images), (0, 0, 0, 0, 1, 0))


class Embedder(_Cells):
    def forward(self, images):
        return self.cells(images).flatten(1) + 4


class OneLogit(_Cells):
    labels = ("red",)

    def forward(self, images):
        return self.cells(images)[:, :1].amax((2, 3))
