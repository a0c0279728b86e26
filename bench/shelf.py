"""The pipeline's workload: a 12 MP photo of 20 cups, and a light detector that finds them."""

import torch
from PIL import Image
from torchvision import models

SIZE, SIDE = (4032, 3024), 320  # of the photo, and of the detector's input
PLACES = [
    (left, top, left + 600, top + 400)
    for top in range(200, 2600, 700)
    for left in range(100, 3400, 800)
]


def stocked(background: Image.Image, item: Image.Image) -> Image.Image:
    for left, top, right, bottom in PLACES:
        background.paste(item.resize((right - left, bottom - top)), (left, top))
    return background


class Detector(torch.nn.Module):
    """It does the work of SSDLite's backbone, with seeded weights. Its boxes are the 20 places."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.backbone = models.mobilenet_v3_large().features
        self.register_buffer("places", torch.tensor(PLACES) * SIDE / torch.tensor(SIZE * 2))

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.backbone(images).mean((2, 3))[:, : len(PLACES)]
        scores = 0.8 + 0.1 * (features + images.mean((1, 2, 3))[:, None]).tanh()
        boxes = self.places + 0.01 * scores[..., None]
        return {"boxes": boxes, "scores": scores, "labels": scores.floor()}
