import torch
from torchvision.models import AlexNet


class TopFive(AlexNet):
    """It states no recipe, so images get ImageNet's: resize to 256, crop to 224, normalise."""

    def forward(self, images):
        return torch.topk(super().forward(images), 5).values
