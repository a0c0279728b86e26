"""Trains on scikit-learn's 8 x 8 digits. Writes digits.pt2, and a held-out digit as seven.png."""

import sys
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_digits

TRAINING_ROWS = 1500


def train(folder):
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32) / 16
    targets = torch.tensor(data.target)
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(100):
        optimizer.zero_grad()
        logits = model(images[:TRAINING_ROWS])
        torch.nn.functional.cross_entropy(logits, targets[:TRAINING_ROWS]).backward()
        optimizer.step()

    any_rows = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(model.eval(), (images[:2].clone(),), dynamic_shapes=any_rows)
    folder.mkdir(parents=True, exist_ok=True)
    torch.export.save(program, folder / "digits.pt2")
    Image.fromarray((images[targets == 7][-1] * 255).byte().numpy()).save(folder / "seven.png")


if __name__ == "__main__":
    train(Path(sys.argv[1]))
