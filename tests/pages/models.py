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
