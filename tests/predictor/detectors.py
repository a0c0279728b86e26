"""Small detectors, each served as detectors.py:NAME."""

from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision.models import detection
from torchvision.transforms.functional import to_tensor

PHOTO = Path(__file__).parents[2] / "examples" / "coffee.jpg"
COLOURS = ("background", "red", "lime", "blue")


def squares(seed, size=(128, 96)):
    """A picture of six coloured squares, and its target."""
    random, side = torch.Generator().manual_seed(seed), min(size) / 4
    cells = torch.cartesian_prod(torch.arange(3.0), torch.arange(2.0)) / torch.tensor([3, 2])
    corners = (cells * torch.tensor(size) + torch.rand(6, 2, generator=random) * side / 3).round()
    boxes = torch.cat([corners, corners + round(side * 0.8)], 1)
    labels, picture = torch.randint(1, 4, (6,), generator=random), Image.new("RGB", size, "grey")
    for box, label in zip(boxes.tolist(), labels, strict=True):
        ImageDraw.Draw(picture).rectangle(box, COLOURS[label])
    return picture, {"boxes": boxes, "labels": labels}


def discs(seed, size=(128, 96)):
    """As `squares`, with a mask for each, and keypoints round it."""
    _, target = squares(seed, size)
    picture, masks = Image.new("RGB", size, "grey"), []
    for box, label in zip(target["boxes"].tolist(), target["labels"], strict=True):
        ImageDraw.Draw(mask := Image.new("1", size)).ellipse(box, 1)
        picture.paste(COLOURS[label], mask=mask)
        masks.append(to_tensor(mask).byte())
    angles, (start, stop) = torch.arange(17) / 17 * 2 * torch.pi, target["boxes"].split(2, 1)
    shares = 0.5 + 0.4 * torch.stack([angles.cos(), angles.sin()], 1)
    points = nn.functional.pad(start[:, None] + shares * (stop - start)[:, None], (0, 1), value=1)
    return picture, target | {"masks": torch.cat(masks), "keypoints": points}


def fcos():
    torch.manual_seed(0)
    steps = [(nn.Conv2d(n, 32, 3, 2, 1), nn.ReLU()) for n in (3, 32, 32)]
    backbone = nn.Sequential(*(layer for step in steps for layer in step))
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    head = detection.fcos.FCOSHead(32, 1, 4, num_convs=1)
    return detection.FCOS(backbone, 4, 96, 160, anchor_generator=anchors, head=head, nms_thresh=0.3)


def _features():
    """Three maps, with strides of 16, 32 and 64."""
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 8, 16, 16), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1))
    return detection.backbone_utils.BackboneWithFPN(body, {"0": "0", "2": "1"}, [8, 8], 8)


def _lively(model):
    """torchvision starts its heads so near to 0 that all scores would be alike."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            layer.reset_parameters()
    return model.eval()


def _anchors():
    return detection.anchor_utils.AnchorGenerator(((16,), (32,), (64,)), ((0.5, 1.0),) * 3)


def faster_rcnn(kind=detection.FasterRCNN, **options):
    backbone, parts = _features(), detection.faster_rcnn
    options["rpn_post_nms_top_n_test"] = 40
    heads = {
        "box_head": parts.TwoMLPHead(8 * 49, 16),
        "box_predictor": parts.FastRCNNPredictor(16, 4),
    }
    return _lively(
        kind(backbone, None, 96, 160, rpn_anchor_generator=_anchors(), **heads, **options)
    )


def mask_rcnn(**options):
    parts = detection.mask_rcnn
    head, predictor = parts.MaskRCNNHeads(8, (16, 16), 1), parts.MaskRCNNPredictor(16, 16, 4)
    options |= {"mask_head": head, "mask_predictor": predictor, "box_detections_per_img": 20}
    model = faster_rcnn(detection.MaskRCNN, **options)
    last = predictor.mask_fcn_logits
    predictor.conv5_mask.weight.data[:] = predictor.conv5_mask.weight.data[..., :1, :1].clone()
    with torch.no_grad(), last.register_forward_hook(_centre_on_0):
        model([to_tensor(Image.open(PHOTO).resize((128, 96)))])
    return model


def _centre_on_0(layer, _, logits):
    """Or its bias would decide every pixel."""
    if len(logits):
        gain = 2 / logits.std((0, 2, 3))
        layer.weight *= gain.view(-1, 1, 1, 1)
        layer.bias[:] = (layer.bias - logits.mean((0, 2, 3))) * gain + 1


def no_masks():
    return mask_rcnn(box_score_thresh=1)


def keypoint_rcnn(points=17):
    parts = detection.keypoint_rcnn
    return faster_rcnn(
        detection.KeypointRCNN,
        keypoint_head=parts.KeypointRCNNHeads(8, (16, 16)),
        keypoint_predictor=parts.KeypointRCNNPredictor(16, points),
        box_detections_per_img=20,
    )


def no_proposals():
    return faster_rcnn(rpn_score_thresh=1)


def retinanet():
    few = {"topk_candidates": 40, "anchor_generator": _anchors()}
    return _lively(detection.RetinaNet(_features(), 4, 96, 160, **few))


def ssd():
    backbone, boxes = _features(), detection.anchor_utils.DefaultBoxGenerator([[2]] * 3)
    backbone.out_channels = [8] * 3
    return _lively(detection.ssd.SSD(backbone, boxes, (128, 96), 4))


class _TurnsPortraits(nn.Module):
    def forward(self, images):
        return images.flip(3) if images.shape[2] > images.shape[3] else images


class _DimsBrightPhotos(nn.Module):
    def forward(self, images):
        return images / 2 if images.mean() > 2 else images


def _fcos_after(step):
    model = _lively(fcos())
    model.backbone.insert(0, step)
    return model


def turns_portraits():
    return _fcos_after(_TurnsPortraits())


def dims_bright_photos():
    return _fcos_after(_DimsBrightPhotos())


def reaches_into_its_backbone():
    model = _lively(fcos())
    model.register_forward_pre_hook(lambda own, _: own.backbone.out_channels and None)
    return model


def trained(model):
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(150):
        pictures, targets = zip(*(squares(4 * step + row) for row in range(4)), strict=True)
        optimizer.zero_grad()
        sum(model([*map(to_tensor, pictures)], [*targets]).values()).backward()
        optimizer.step()
    return model.eval()


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.detector = fcos()

    def forward(self, images):
        return self.detector(images)


class Yolo(nn.Module):
    """Each cell of 32 pixels gives a box that may reach into its neighbours', of three classes."""

    def __init__(self, layout="yolov8"):
        super().__init__()
        torch.manual_seed(0)
        self.layout = layout
        self.cells = nn.Sequential(nn.AvgPool2d(16), nn.Conv2d(3, 8, 2, 2))
        grid = torch.cartesian_prod(torch.arange(6.0), torch.arange(8.0)).flip(1)
        self.register_buffer("grid", 32 * grid)

    def forward(self, images):
        cells = (self.cells(images - 0.4).flatten(2).transpose(1, 2) * 4).sigmoid()
        centres, sides = self.grid + 32 * cells[..., :2], 130 + 100 * cells[..., 2:4]
        if self.layout == "yolov5":
            return (torch.cat([centres, sides, cells[..., 4:]], 2),)
        if self.layout == "yolov8":
            return torch.cat([centres, sides, cells[..., 5:]], 2).transpose(1, 2)
        scores, classes = cells[..., 5:].max(2, keepdim=True)
        shares = torch.cat([centres, sides], 2) / torch.tensor([256, 192] * 2)
        if self.layout == "rtdetr":
            return torch.cat([shares, scores, classes.float()], 2)
        if self.layout == "older rtdetr":
            return torch.cat([shares, cells[..., 5:]], 2)
        return torch.cat([centres - sides / 2, centres + sides / 2, scores, classes.float()], 2)


def end_to_end():
    return Yolo("yolov10")


class YoloSeg(Yolo):
    """With 32 prototypes, and a weight of each for every box."""

    def __init__(self, layout="yolov8"):
        super().__init__(layout)
        self.prototypes, self.weights = nn.Conv2d(3, 32, 4, 4), nn.Conv2d(3, 32, 32, 32)

    def forward(self, images):
        weights = self.weights(images - 0.4).flatten(2).transpose(1, 2)
        table = _with_fields(super().forward(images), weights, self.layout)
        return table, self.prototypes(4 * (images - 0.5))


class YoloPose(Yolo):
    """Each keypoint lies within 20 pixels of its cell."""

    def __init__(self, layout="yolov8", shape=(17, 3)):
        super().__init__(layout)
        self.shape, self.points = shape, nn.Conv2d(3, shape[0] * shape[1], 32, 32)

    def forward(self, images):
        points = self.points(4 * (images - 0.4)).flatten(2).transpose(1, 2).sigmoid()
        points = points.reshape(-1, len(self.grid), *self.shape)
        places = self.grid[:, None] + 40 * points[..., :2] - 20
        fields = torch.cat([places, points[..., 2:]], 3).flatten(2)
        return _with_fields(super().forward(images), fields, self.layout)


def _with_fields(table, fields, layout):
    if layout == "yolov8":
        return torch.cat([table, fields.transpose(1, 2)], 1)
    return torch.cat([table[0] if layout == "yolov5" else table, fields], 2)


class ForTwoImages(Yolo):
    """As an export with nms=True and batch=2, whose loop over the images is unrolled."""

    def forward(self, images):
        table = super().forward(images)
        return torch.stack([table[0], table[1]])


def yolo_cls(softmax):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 8, 8), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(128, 3)
    layers[-1].weight.data *= 8
    return nn.Sequential(*layers, *[nn.Softmax(1)] * softmax)


class WhiteOnly(nn.Module):
    def forward(self, images):
        table, is_white = images.new_zeros(images.shape[0], 1, 6), images.amin((1, 2, 3)) > 0.9
        if len(images[is_white]):
            table[is_white] = torch.tensor([0, 0, 32, 32, 1.0, 0])
        return table
