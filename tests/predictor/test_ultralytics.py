"""Real exports of Ultralytics' -seg and -pose models, against Ultralytics' own answers."""

import json
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

from pixrelay.imaging.run_lengths import Window, encode
from tests.imaging.pictures import photo
from tests.predictor.small_models import load
from tests.support.references import run_reference
from tests.support.spatial import answer, assert_same_boxes, details_apart, instance_mask

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("quick_children")]
SIZES = (256, 192), (600, 400), (333, 517), (2000, 1500)
EXPORTS = {
    "seg.onnx": {"model": "yolov8n-seg"},
    "seg-nms.onnx": {"model": "yolo11n-seg", "nms": True, "dynamic": True, "conf": 0.001},
    "seg-end-to-end.torchscript": {"model": "yolo26n-seg", "nms": False},
    "pose-dynamic.onnx": {"model": "yolo11n-pose", "dynamic": True},
    "pose-nms.torchscript": {"model": "yolov8n-pose", "nms": True, "conf": 0.001},
    "pose-end-to-end.onnx": {"model": "yolo26n-pose", "nms": False},
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ultralytics")
    for index, size in enumerate(SIZES):
        photo(*size).save(folder / f"{index}.png", compress_level=1)
    exports = json.dumps([{"file": file} | options for file, options in EXPORTS.items()])
    script = Path(__file__).with_name("ultralytics_reference.py")
    return folder, run_reference(script, exports, folder=folder)


@pytest.mark.parametrize("file", EXPORTS)
def test_the_best_boxes_have_ultralytics_masks_and_keypoints(exported, file):
    """Our resizing is within a level of OpenCV's, and an untrained model magnifies that."""
    folder, answers = exported
    model, with_theirs, with_ours = load(folder / file), [], []
    for index, (size, theirs) in enumerate(zip(SIZES, answers[file], strict=True)):
        if "masks" in theirs:
            masks = [instance_mask({"mask": mask}) for mask in theirs["masks"]]
            assert [encode(Window(mask), size) for mask in masks] == theirs["masks"]  # pycocotools'
            theirs = theirs | {"masks": masks}
        ask = partial(answer, model, (folder / f"{index}.png").read_bytes(), threshold=0.001)
        entries = ask(np.load(folder / f"{index}.npy"), top_k=10)
        assert_same_boxes(entries, theirs, size)
        with_theirs.append(details_apart(entries, theirs, size))
        with_ours.append(details_apart(ask(top_k=40), theirs, size))
    exact, ours = (np.concatenate([*chain(*each)]) for each in (with_theirs, with_ours))
    for name, values in (("OpenCV's pixels", exact), ("ours", ours)):
        print(file, name, len(values), np.quantile(values, [0, 0.05, 0.5, 0.95, 1]).round(3))
    if file.startswith("seg"):
        assert exact.min() > 0.99 and np.median(ours) > 0.9
    else:
        assert exact.max() < 0.1 and np.median(ours) < 1
