"""Draws a detector's answer with supervision: annotate.py URL MODEL PHOTO OUTPUT."""

import sys
from typing import Any

import numpy as np
import supervision as sv
from PIL import Image, ImageOps

import pixrelay

Answer = list[dict[str, Any]]


def to_detections(answer: Answer) -> sv.Detections:
    if not answer:
        return sv.Detections.empty()
    edges = "xmin", "ymin", "xmax", "ymax"
    masks = [each["mask"] for each in answer if "mask" in each]
    # COCO states a mask's height first, and supervision wants its width first.
    planes = [sv.rle_to_mask(mask["counts"], mask["size"][::-1]) for mask in masks]
    return sv.Detections(
        xyxy=np.array([[each["box"][edge] for edge in edges] for each in answer]),
        mask=np.array(planes) if planes else None,
        confidence=np.array([each["score"] for each in answer]),
        class_id=np.array([each["index"] for each in answer]),
        data={"class_name": np.array([each["label"] or str(each["index"]) for each in answer])},
    )


def to_keypoints(answer: Answer) -> sv.KeyPoints:
    if not (answer and "keypoints" in answer[0]):
        return sv.KeyPoints.empty()
    points = np.array([[(p["x"], p["y"], p["score"]) for p in e["keypoints"]] for e in answer])
    return sv.KeyPoints(
        xy=points[..., :2],
        class_id=np.array([each["index"] for each in answer]),
        keypoint_confidence=points[..., 2],
        visible=points[..., 2] > 0.5,
    )


def annotate(url: str, model: str, photo: str, output: str) -> None:
    with pixrelay.Client(url, model) as client:
        answer = client.predict(photo)
    # The answer is in the pixels of the upright photo.
    picture = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
    detections, keypoints = to_detections(answer), to_keypoints(answer)
    for annotator in sv.MaskAnnotator(), sv.BoxAnnotator(), sv.LabelAnnotator():
        picture = annotator.annotate(picture, detections)
    for annotator in sv.EdgeAnnotator(), sv.VertexAnnotator():
        picture = annotator.annotate(picture, keypoints)
    picture.save(output)


if __name__ == "__main__":
    annotate(*sys.argv[1:])
