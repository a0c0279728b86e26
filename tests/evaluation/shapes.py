"""Trains a small network on the tutorial's shapes, and saves it at several stages as versions."""

import random

import torch
from torch import nn

from examples.shapes.train import CLASSES, draw, prepare

CONFIG = f"""
labels: {list(CLASSES)}
recipe: {{size: 32, mode: squash, mean: 0.5, std: 0.5}}
"""


def build():
    layers = [(nn.Conv2d(inputs, 16, 3, 2), nn.ReLU()) for inputs in (3, 16, 16)]
    return nn.Sequential(*sum(layers, ()), nn.Flatten(), nn.Linear(16 * 9, len(CLASSES)))


def write_versions(folder, steps):
    random.seed(0)
    torch.manual_seed(0)
    targets = torch.arange(600) % len(CLASSES)
    images = torch.stack([prepare(draw(CLASSES[target])) for target in targets])
    optimizer = torch.optim.Adam((model := build()).parameters(), lr=2e-3)
    for step in range(1, max(steps) + 1):
        batch = torch.randint(len(images), (24,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), targets[batch]).backward()
        optimizer.step()
        if step in steps:
            (version := folder / str(steps.index(step) + 1)).mkdir(parents=True)
            torch.export.save(torch.export.export(model, (images[:1],)), version / "model.pt2")
            (version / "config.yaml").write_text(CONFIG)
    (folder / "config.pbtxt").write_text("version_policy {all {}}")


def write_photos(folder, count):
    random.seed(count)
    for number in range(count):
        (shape := folder / CLASSES[number % len(CLASSES)]).mkdir(parents=True, exist_ok=True)
        draw(shape.name).save(shape / f"{number}.png")
    return folder
