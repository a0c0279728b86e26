"""What exports of Ultralytics' YOLO and of YOLOv5 say of themselves. No framework is imported."""

import ast
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pixrelay.errors import StartupError, first_line
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay.model.labels import labels_from
from pixrelay.model.overrides import Overrides
from pixrelay.resolver.recipes import default_recipe
from pixrelay.settings import BoxLayout
from pixrelay.tasks.base import Shapes

_ORIGIN = "its metadata"


def described_by_metadata(
    facts: Facts, metadata: Mapping[str, Any], output_shapes: Shapes, overrides: Overrides
) -> Facts | None:
    """None if the metadata is not Ultralytics' or YOLOv5's. `output_shapes` may lack any output."""
    # YOLOv5's classifiers have the same metadata as its detectors.
    if is_yolo_detector(metadata) and len(next(iter(output_shapes.values()), ())) != 2:
        return with_metadata(facts, metadata)
    return None


def is_yolo_detector(metadata: Mapping[str, Any]) -> bool:
    """Ultralytics' RT-DETR has the same metadata, but other boxes and another recipe."""
    about = f"{metadata.get('head')} {metadata.get('description')}".upper().replace("-", "")
    is_detector = metadata.get("task", "detect") == "detect" and "RTDETR" not in about
    return is_detector and {"names", "stride"} <= metadata.keys()


def with_metadata(facts: Facts, metadata: Mapping[str, Any]) -> Facts:
    """With the task, the layout, the labels and the recipe."""
    try:
        labels = labels_from(_value(metadata["names"]))
        size = _value(metadata.get("imgsz") or metadata.get("shape") or [])[-2:]
        layout = _layout(metadata)
        depth = int(metadata.get("channels", 3))
        inputs = facts.inputs or (TensorSpec("FP32", (-1, depth, *(size or (-1, -1)))),)
        recipe = default_recipe(replace(facts, inputs=inputs, box_layout=layout))
        recipe = recipe.updated({"size": size}) if recipe and size else recipe
    except (ValueError, SyntaxError, TypeError, AttributeError) as error:
        raise StartupError(f"its YOLO metadata can't be read: {first_line(error)}") from None
    facts = replace(facts, inputs=inputs).decided(_ORIGIN, recipe=recipe)
    return facts.decided(_ORIGIN, task="detection", box_layout=layout, labels=labels)


def _layout(metadata: Mapping[str, Any]) -> BoxLayout:
    if "task" not in metadata:
        return "yolov5"
    has_nms = _value(metadata.get("args", {})).get("nms")
    return "yolov10" if has_nms or _value(metadata.get("end2end")) else "yolov8"


def _value(stored: Any) -> Any:
    """ONNX holds each as Python's text for it."""
    return ast.literal_eval(stored) if isinstance(stored, str) else stored
