"""Real exports of Ultralytics' -seg and -pose models, against Ultralytics' own answers."""

import json
from pathlib import Path

import numpy as np
import pytest

from pixrelay.imaging.run_lengths import Window, encode
from tests.imaging.pictures import photo
from tests.predictor.small_models import load
from tests.support.references import run_reference
from tests.support.spatial import answer, assert_same_boxes, details_apart, instance_mask

pytestmark = [pytest.mark.large, pytest.mark.warm_starts]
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
    """An untrained model magnifies one level's difference, so this tests our resizing too."""
    folder, answers = exported
    model, apart = load(folder / file), []
    for index, (size, theirs) in enumerate(zip(SIZES, answers[file], strict=True)):
        if "masks" in theirs:
            masks = [instance_mask({"mask": mask}) for mask in theirs["masks"]]
            assert [encode(Window(mask), size) for mask in masks] == theirs["masks"]  # pycocotools'
            theirs = theirs | {"masks": masks}
        entries = answer(model, (folder / f"{index}.png").read_bytes(), threshold=0.001, top_k=10)
        assert_same_boxes(entries, theirs, size)
        apart += details_apart(entries, theirs, size)
    values = np.concatenate(apart)
    print(file, len(values), np.quantile(values, [0, 0.5, 1]).round(3))
    assert values.min() > 0.99 if file.startswith("seg") else values.max() < 0.1
