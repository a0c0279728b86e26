import torch


class Double(torch.nn.Module):
    def forward(self, numbers):
        return numbers * 2


class Fickle(torch.nn.Module):
    """Breaks its contract for one value."""

    def forward(self, numbers):
        return numbers[:, :1] if (numbers == 666).any() else numbers


class Pair(torch.nn.Module):
    def forward(self, numbers, counts):
        return {"scaled": numbers * counts[:, None], "next": counts + 1}


class Embedding(torch.nn.Module):
    def forward(self, images):
        return images.mean((2, 3))
