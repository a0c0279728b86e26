"""Trains a ResNet-18 on drawn shapes. Writes shapes.pth, and held-out pictures under photos/."""

import random
import sys
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torchvision import models, transforms

CLASSES = ("circle", "square", "triangle")
STEPS, BATCH, HELD_OUT_PER_CLASS = 40, 24, 100

prepare = transforms.Compose(
    [transforms.Resize((32, 32)), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
)


def draw(shape):
    dark, light = (tuple(random.randint(low, low + 90) for _ in "RGB") for low in (0, 165))
    picture = Image.new("RGB", (96, 96), dark)
    pen = ImageDraw.Draw(picture)
    x, y, radius = random.randint(42, 54), random.randint(42, 54), random.randint(30, 40)
    if shape == "circle":
        pen.circle((x, y), radius, light)
    else:
        pen.regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=light)
    return picture


def train():
    model = models.resnet18(num_classes=len(CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4, fused=True)
    for _ in range(STEPS):
        targets = torch.randint(len(CLASSES), (BATCH,))
        images = torch.stack([prepare(draw(CLASSES[target])) for target in targets])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), targets).backward()
        optimizer.step()
    return model


def main(folder):
    random.seed(0)
    torch.manual_seed(0)
    for shape in CLASSES:
        (photos := folder / "photos" / shape).mkdir(parents=True, exist_ok=True)
        for number in range(HELD_OUT_PER_CLASS):
            draw(shape).save(photos / f"{number}.png")
    torch.save(train().state_dict(), folder / "shapes.pth")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
