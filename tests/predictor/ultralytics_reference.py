"""Runs in the references' environment: exports seeded YOLO models, and gives their own answers.

Its argument is JSON: a list of exports, each with a `file`, a `model`, and options for `export`.
Each export is run on every PNG file in the working folder.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from pycocotools import mask as coco
from torchvision.transforms.functional import to_tensor
from ultralytics import YOLO

SIDE, GREY = 256, (114, 114, 114)
# For the last layer of each branch of the head, the mean and deviation that its outputs are given.
BRANCHES = {"cv2": (2, 0.5), "cv3": (-5, 1), "cv4": (0, 0.5), "cv4_kpts": (0, 0.5)}


def seeded(name, photos):
    """A new model's outputs hardly vary, so each layer is scaled to what the photos give it."""
    torch.manual_seed(0)
    yolo = YOLO(f"{name}.yaml")
    for path, layer in yolo.model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            layer.weight.data.fill_(0.2)  # or the depth would magnify a pixel's rounding
        elif getattr(layer, "bias", None) is not None and isinstance(layer, torch.nn.Conv2d):
            branch = [*path.split("."), ""][2].removeprefix("one2one_")
            if branch in BRANCHES:
                layer.register_forward_hook(_scaler(*BRANCHES[branch]))
    with torch.no_grad():
        pictures = [ImageOps.pad(Image.open(each), (SIDE, SIDE), color=GREY) for each in photos]
        yolo.model.train()(torch.stack([*map(to_tensor, pictures)]))
    for layer in yolo.model.eval().modules():
        layer._forward_hooks.clear()
    return yolo


def _scaler(mean, deviation):
    def scale(layer, given, result):
        layer.weight *= deviation / result.std((0, 2, 3)).view(-1, 1, 1, 1)
        layer.bias.zero_()
        layer.bias += mean - layer.forward(*given).mean((0, 2, 3))

    return scale


def answer(result):
    boxes = result.boxes
    found = {"boxes": boxes.xyxy, "scores": boxes.conf, "labels": boxes.cls}
    found |= {"keypoints": result.keypoints.data} if result.keypoints else {}
    found = {key: values.tolist() for key, values in found.items()}
    if result.masks:
        masks = coco.encode(np.asfortranarray(result.masks.data.permute(1, 2, 0), np.uint8))
        found["masks"] = [mask | {"counts": mask["counts"].decode()} for mask in masks]
    return found


def main():
    photos, answers = sorted(Path().glob("*.png")), {}
    for export in json.loads(sys.argv[1]):
        file, name = Path(export.pop("file")), export.pop("model")
        options = {"format": file.suffix[1:], "imgsz": SIDE} | export
        options |= {"simplify": False} if file.suffix == ".onnx" else {}
        Path(seeded(name, photos).export(**options)).rename(file)
        yolo = YOLO(file)
        results = (yolo(each, conf=0.05, rect=False, retina_masks=True)[0] for each in photos)
        answers[file.name] = [*map(answer, results)]
    print(json.dumps(answers))


if __name__ == "__main__":
    main()
