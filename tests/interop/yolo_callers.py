"""Runs in the references' environment, and calls our YOLO models as other libraries' users do.

The first argument names a function, and the second is a JSON list of calls to it. Both functions
give their results as supervision holds them.
"""

import json
import runpy
import sys
from pathlib import Path

import supervision as sv
from ultralytics import YOLO

import pixrelay

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples/supervision/annotate.py")
SIDE = 256  # of the exports; Ultralytics would run a dynamic one at 640
THRESHOLD, MOST = 0.001, 10  # the best few, since a seeded model may find hundreds or none


def by_ultralytics(photo, model, task, options):
    """`model` is a file or a URL."""
    options |= {"imgsz": SIDE, "conf": THRESHOLD, "max_det": MOST, "retina_masks": True}
    (result,) = YOLO(model, task)(photo, **options)
    keypoints = sv.KeyPoints.from_ultralytics(result) if result.keypoints else sv.KeyPoints.empty()
    return listed(sv.Detections.from_ultralytics(result), keypoints)


def by_the_example(photo, url, name, drawing):
    EXAMPLE["annotate"](url, name, photo, drawing)
    with pixrelay.Client(url, name) as client:
        answer = client.predict(photo, threshold=THRESHOLD, top_k=MOST)
    return listed(EXAMPLE["to_detections"](answer), EXAMPLE["to_keypoints"](answer))


def listed(detections, keypoints):
    masks = () if detections.mask is None else detections.mask
    return {
        "boxes": detections.xyxy.tolist(),
        "scores": detections.confidence.tolist(),
        "names": [*detections.data.get("class_name", ())],
        "masks": [{"size": m.shape, "counts": sv.mask_to_rle(m, compressed=True)} for m in masks],
        "keypoints": keypoints.xy.tolist(),
    }


if __name__ == "__main__":
    function = {"ultralytics": by_ultralytics, "example": by_the_example}[sys.argv[1]]
    print(json.dumps([function(*call) for call in json.loads(sys.argv[2])]))
