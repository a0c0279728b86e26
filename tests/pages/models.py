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


class Figures(torch.nn.Module):
    """Two boxes with round masks and COCO's keypoints, as torchvision's detectors give them."""

    def __init__(self, boxes=((20, 20, 110, 200), (130, 60, 210, 200)), scores=(0.9, 0.3)):
        super().__init__()
        boxes, count = torch.tensor(boxes, dtype=torch.float32), len(boxes)
        side = torch.linspace(-1, 1, 30)
        disc = (1.3 - torch.hypot(side, side[:, None])).clamp(0, 1)
        # The nose, then each left point and its mirror image, as shares of the box.
        left = [(0.56, 0.08), (0.64, 0.1), (0.72, 0.24), (0.86, 0.4), (0.92, 0.55), (0.64, 0.56)]
        left += (0.68, 0.76), (0.7, 0.95)
        shares = torch.tensor([(0.5, 0.12), *(p for x, y in left for p in ((x, y), (1 - x, y)))])
        points = boxes[:, None, :2] + shares * (boxes[:, None, 2:] - boxes[:, None, :2])
        self.found = {
            "boxes": boxes,
            "scores": torch.tensor(scores),
            "labels": torch.arange(count) % 2,
            "box_masks": disc.expand(count, -1, -1),
            "mask_boxes": boxes,
            "keypoints": torch.nn.functional.pad(points, (0, 1), value=1),
            "keypoints_scores": torch.tensor([5.0] * 16 + [-5]).expand(count, -1),  # one is hidden
        }

    def forward(self, images):
        return {name: rows.expand(len(images), *rows.shape) for name, rows in self.found.items()}
