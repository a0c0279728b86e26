from typing import ClassVar

import torch
from torchvision.models import AlexNet


class TopFive(AlexNet):
    recipe: ClassVar = {
        "resize": 256,
        "size": 224,
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
    }

    def forward(self, images):
        return torch.topk(super().forward(images), 5).values
