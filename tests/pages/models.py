"""Small models with the kinds of contract that the OpenAPI document must describe."""

import torch


def table():
    return torch.nn.Linear(4, 3)


class Tokens(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(2, 3)

    def forward(self, ids, mask):
        return {"sum": (self.table(ids) * mask[..., None]).sum(1), "count": mask.sum(1)}


class Weighed(torch.nn.Module):
    def forward(self, images, weight):
        return images.mean((2, 3)) * weight


def digits():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))


class TwoBoxes(torch.nn.Module):
    """The left half of its tensor, and a less likely box at the bottom right."""

    def forward(self, images):
        boxes = torch.tensor([[0, 0, 112, 224], [168, 168, 224, 224.0]])
        found = {"boxes": boxes, "scores": torch.tensor([0.9, 0.3]), "labels": torch.arange(2)}
        return {name: rows.expand(len(images), *rows.shape) for name, rows in found.items()}


class Crowd(torch.nn.Module):
    """Boxes that nearly coincide, and small ones at the right edge and in the last corner."""

    def forward(self, images):
        close = [[20 + 3 * n, 40 + n, 120 + 3 * n, 140] for n in range(4)]
        boxes = torch.tensor([*close, [210, 0, 224, 20], [214, 218, 224, 224.0]])
        scores, labels = torch.linspace(0.95, 0.7, 6), torch.tensor([0, 1, 0, 1, 0, 0])
        found = {"boxes": boxes, "scores": scores, "labels": labels}
        return {name: rows.expand(len(images), *rows.shape) for name, rows in found.items()}


class Tokenised(torch.nn.Module):
    """An embedder's outputs, as large as DINOv2's."""

    def forward(self, images):
        tokens = images.flatten(1)[:, : 257 * 384].reshape(-1, 257, 384)
        return {"last_hidden_state": tokens, "pooler_output": images.mean((2, 3))}
