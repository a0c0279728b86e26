"""Reads the metadata in exports of Ultralytics and of YOLOv5. No framework is imported."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pixrelay.errors import StartupError, first_line
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import BoxDetails, Facts
from pixrelay.model.labels import labels_from
from pixrelay.model.overrides import Overrides
from pixrelay.resolver.recipes import default_recipe
from pixrelay.settings import BoxLayout
from pixrelay.tasks.base import Shapes
from pixrelay.tasks.box_details import default_keypoint_names
from pixrelay.tasks.box_layouts import LAYOUTS, LETTERBOX

Metadata = Mapping[str, Any]

_ORIGIN = "its metadata"
_PROTOTYPES = 32  # unless the export's shapes say otherwise
# What the export gives, for each YOLO task that we serve as detection with details.
_DETAILED = {"segment": "boxes with instance masks", "pose": "boxes with keypoints"}
# The same for each task whose outputs we can't decode.
_UNREAD = {
    "obb": "oriented boxes",
    "semantic": "a map of class indexes, where its TorchScript export gives their scores",
    "depth": "a depth map",
}


def described_by_metadata(
    facts: Facts, metadata: Metadata, output_shapes: Shapes, overrides: Overrides
) -> Facts | None:
    """None if the metadata is not Ultralytics' or YOLOv5's. `output_shapes` may lack any output."""
    if not (shape := input_shape(metadata)):
        return None
    facts = replace(facts, inputs=facts.inputs or (TensorSpec("FP32", (-1, *shape[1:])),))
    if "task" in metadata:
        facts = replace(facts, yolo_metadata=_for_its_client(metadata, facts.inputs[0]))
    first = next(iter(output_shapes.values()), ())
    task = metadata.get("task") or _yolov5s_task(output_shapes)
    with _reading():
        labels = labels_from(_value(metadata["names"]))
        if task == "detect" or (task in _DETAILED and overrides.allows("detection")):
            details, extra = _details(task, metadata, output_shapes, len(labels))
            layout = overrides.box_layout or _layout(metadata, first, len(labels), extra)
            recipe = _recipe(facts, shape, LAYOUTS[layout].recipe or LETTERBOX)
            facts = facts.decided(_ORIGIN, task="detection", box_layout=layout, box_details=details)
        elif task == "classify":
            recipe = _classifiers_recipe(facts, shape, is_yolov5="task" not in metadata)
            facts = facts.decided(_ORIGIN, task="classification")
        elif task == "semantic" and len(first) == 4:
            recipe = _recipe(facts, shape, LETTERBOX)
            facts = facts.decided(_ORIGIN, task="segmentation")
        else:
            facts = facts.decided(_ORIGIN, recipe=_recipe(facts, shape, LETTERBOX))
            return _as_tensors(facts, task, overrides)
    return facts.decided(_ORIGIN, recipe=recipe, labels=labels)


def _for_its_client(metadata: Metadata, served: TensorSpec) -> str:
    """The description is left out, since it names a path on the machine that trained the model."""
    public = {key: value for key, value in metadata.items() if key != "description"}
    with _reading():
        # The client would send other sizes than the one at which we serve a TorchScript export.
        if (args := _value(public.get("args", {}))).get("dynamic") and -1 not in served.shape[-2:]:
            public["args"] = args | {"dynamic": False}
    return repr(public)


def input_shape(metadata: Metadata) -> tuple[int, ...] | None:
    """The exported input's shape, with -1 for an unstated side. None if this is no YOLO export."""
    if not {"names", "stride"} <= metadata.keys():
        return None
    with _reading():
        if "shape" in metadata:  # as YOLOv5 writes it
            rows, depth, height, width = _value(metadata["shape"])
        else:
            rows, depth = metadata.get("batch", 1), metadata.get("channels", 3)
            height, width = _value(metadata.get("imgsz") or (-1, -1))
        return int(rows), int(depth), int(height), int(width)


def _yolov5s_task(output_shapes: Shapes) -> str:
    """YOLOv5 writes the same metadata for each of its three tasks."""
    match [len(shape) for shape in output_shapes.values()]:
        case [2]:
            return "classify"
        case [3, 4, *_]:
            return "segment"
    return "detect"


def _details(
    task: str, metadata: Metadata, output_shapes: Shapes, classes: int
) -> tuple[BoxDetails | None, int]:
    """What each box has, and the number of fields that this takes in the table."""
    if task == "segment":
        counts = (shape[1] for shape in output_shapes.values() if len(shape) == 4 and shape[1] > 0)
        return BoxDetails(masks="prototypes"), next(counts, _PROTOTYPES)
    if task != "pose":
        return None, 0
    count, fields = _value(metadata.get("kpt_shape")) or (0, 0)
    if count < 1 or fields not in (2, 3):
        raise ValueError("kpt_shape must give the number of keypoints, and 2 or 3")
    stated = {int(key): each for key, each in (_value(metadata.get("kpt_names")) or {}).items()}
    names = [_keypoint_names(stated.get(index) or (), count) for index in range(classes)]
    names = names if len({*names}) > 1 else names[:1]
    return BoxDetails(keypoints=(*names,), keypoint_fields=fields), count * fields


def _keypoint_names(stated: Sequence[Any], count: int) -> tuple[str, ...]:
    """Where a data set has no names, Ultralytics numbers them."""
    names = tuple(map(str, stated))
    are_names = len(names) == count and names != tuple(map(str, range(count)))
    return names if are_names else default_keypoint_names(count)


def _layout(metadata: Metadata, shape: Sequence[int], classes: int, extra: int) -> BoxLayout:
    if "task" not in metadata:
        return "yolov5"
    # Older exports name their family only in the description, before the data set's path.
    about = metadata.get("head") or str(metadata.get("description")).partition(" model")[0]
    if "RTDETR" in (family := about.upper().replace("-", "")):
        return "rtdetr"
    if _value(metadata.get("args", {})).get("nms") or _value(metadata.get("end2end")):
        return "yolov10"
    if "end2end" in metadata:
        return "yolov8"
    # Ultralytics' detectors have only these two output shapes, and no grid has just six cells.
    match shape:
        case [_, _, fields] if fields == 6 + extra:
            return "yolov10"
        case [_, fields, _] if fields == 4 + classes + extra:
            return "yolov8"
    return "yolov10" if "V10" in family else "yolov8"


def _recipe(facts: Facts, shape: Sequence[int], fields: Mapping[str, Any]) -> Recipe | None:
    """The size comes from the input's fixed shape, or else the metadata, or else `fields`."""
    if not (recipe := default_recipe(facts)):
        return None
    sides = zip(facts.inputs[0].shape[-2:], shape[-2:], (fields["size"],) * 2, strict=True)
    size = [next(side for side in choices if side > 0) for choices in sides]
    return recipe.updated({**fields, "size": size if recipe.layout == "CHW" else recipe.size})


def _classifiers_recipe(facts: Facts, shape: Sequence[int], *, is_yolov5: bool) -> Recipe | None:
    """Both libraries crop the largest square. Only YOLOv5 normalises as for ImageNet."""
    own = {"antialias": False} if is_yolov5 else {"mean": 0, "std": 1}
    if not (recipe := _recipe(facts, shape, {"size": 224, **own})):
        return None
    height, width = recipe.size
    return recipe.updated({"resize": height} if height == width else {"mode": "squash"})


def _as_tensors(facts: Facts, task: str, overrides: Overrides) -> Facts:
    """For outputs that no task decodes. Photos are refused unless the user asks for --task raw."""
    problem = f"it is a YOLO export for the task {task}"
    problem += f", and gives {gives}" if (gives := (_DETAILED | _UNREAD).get(task)) else ""
    reader = (
        "Only --task detection reads that; or" if task in _DETAILED else "No --task reads that:"
    )
    problem += f". {reader} give --task raw, and decode its tensors in a hook"
    if overrides.task == "raw":
        return facts
    if overrides.task or overrides.labels:
        raise StartupError(problem)
    return replace(facts, recipe_problem=problem).decided(_ORIGIN, task="raw")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, SyntaxError, TypeError, AttributeError) as error:
        raise StartupError(f"its YOLO metadata can't be read: {first_line(error)}") from None


def _value(stored: Any) -> Any:
    """ONNX metadata holds each value as a Python literal in a string."""
    return ast.literal_eval(stored) if isinstance(stored, str) else stored
