"""Runs in the references' environment: exports seeded YOLO models, and gives their own answers.

Its argument is JSON: a list of exports, each with a `file`, a `model`, and options for `export`.
Its `branches` may override those of `BRANCHES`.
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

from pixrelay_predictor.pytorch.jit import restore_jit

SIDE, GREY = 256, (114, 114, 114)
PREDICT = {"imgsz": SIDE, "conf": 0.001, "max_det": 10, "rect": False, "retina_masks": True}
# For the last layer of each branch of the head, the mean and deviation that its outputs are given.
BRANCHES = {"cv2": (2, 0.5), "cv3": (-4, 2), "cv4": (0, 0.5), "cv4_kpts": (0, 0.5)}


def seeded(name, photos, branches):
    """A new model's outputs hardly vary, so each layer is scaled to what the photos give it."""
    torch.manual_seed(0)
    yolo = YOLO(f"{name}.yaml")
    for path, layer in yolo.model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            layer.weight.data.fill_(0.2)  # or the depth would magnify a pixel's rounding
        elif isinstance(layer, torch.nn.Conv2d):
            # Kernels that blur give masks with shapes, where random ones give noise.
            layer.weight.data[:] = layer.weight.data.mean((2, 3), keepdim=True)
            branch = [*path.split("."), ""][2].removeprefix("one2one_")
            if branch in branches and layer.bias is not None:
                layer.register_forward_hook(_scaler(*branches[branch]))
    with torch.no_grad():
        pictures = [ImageOps.pad(Image.open(each), (SIDE, SIDE), color=GREY) for each in photos]
        images = torch.stack([*map(to_tensor, pictures)]).repeat(2, 1, 1, 1)
        # With no tints among them, the model would react sharply to a tint of a quarter level.
        yolo.model.train()(images + 0.2 * torch.randn(len(images), 3, 1, 1))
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
    restore_jit()
    photos, answers = sorted(Path().glob("*.png")), {}
    for export in json.loads(sys.argv[1]):
        file, name = Path(export.pop("file")), export.pop("model")
        branches = BRANCHES | export.pop("branches", {})
        options = {"format": file.suffix[1:], "imgsz": SIDE} | export
        options |= {"simplify": False} if file.suffix == ".onnx" else {}
        Path(seeded(name, photos, branches).export(**options)).rename(file)
        yolo = YOLO(file)
        results = (yolo(each, **PREDICT)[0] for each in photos)
        answers[file.name] = [*map(answer, results)]
    print(json.dumps(answers))


if __name__ == "__main__":
    main()
