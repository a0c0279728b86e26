"""Models that return a corner's colour: at once, or after a fixed processor time for each row."""

import hashlib
import time
from typing import ClassVar

import torch

SECONDS_A_ROW = 0.04
_BLOCK = bytes(1 << 20)


class Quick(torch.nn.Module):
    recipe: ClassVar = {"size": 224, "mode": "squash", "mean": 0, "std": 1}

    def forward(self, images):
        return (images[:, :, 0, 0] * 255).round()


class Slow(Quick):
    def forward(self, images):
        # It computes and does not sleep, so that every refusal competes with it for the cores.
        done = time.thread_time() + SECONDS_A_ROW * len(images)
        while time.thread_time() < done:
            hashlib.sha256(_BLOCK)  # releases the GIL, as torch does
        return super().forward(images)
