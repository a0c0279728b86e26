"""Prints SAHI's boxes for each photo, with its own defaults and its own DETR."""

import json
import sys

from sahi import AutoDetectionModel
from sahi.predict import get_sliced_prediction

name, side, threshold, *photos = sys.argv[1:]
model = AutoDetectionModel.from_pretrained(
    "huggingface", model_path=name, confidence_threshold=float(threshold), device="cpu"
)
results = (get_sliced_prediction(photo, model, int(side), int(side), verbose=0) for photo in photos)
found = [
    [
        (box.category.name, box.score.value, box.bbox.to_xyxy())
        for box in each.object_prediction_list
    ]
    for each in results
]
print(json.dumps(found, default=float))
