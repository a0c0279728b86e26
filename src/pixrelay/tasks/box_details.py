"""What a detector gives for each box beside its place and class: a mask, and keypoints.

A YOLO has them in further fields of its table of boxes, and torchvision in outputs of their own.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pixrelay.errors import ModelError
from pixrelay.imaging.geometry import Placement
from pixrelay.imaging.instance_masks import Patch, patch_of
from pixrelay.model.facts import BoxDetails, MaskLayout, Traits
from pixrelay.tasks.base import Shapes, listed, shapes_of
from pixrelay.tensors import Array, Tensors

_COCO_KEYPOINTS = (
    "nose",
    *(
        f"{side}_{part}"
        for part in ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
        for side in ("left", "right")
    ),
)
_MASK_OUTPUTS = {"boxes": ("box_masks", "mask_boxes"), "tensor": ("masks",)}
_KEYPOINT_OUTPUTS = "keypoints", "keypoints_scores"
_ONE_PLANE = np.ones(1, np.float32)
# torchvision pastes a mask a little beyond its box: by under this share of its sides, and pixels.
_SPILL, _SPILT_PIXELS = 0.1, 2


def default_keypoint_names(count: int) -> tuple[str, ...]:
    return _COCO_KEYPOINTS if count == len(_COCO_KEYPOINTS) else tuple(map(str, range(count)))


def named_details(model: Traits, shapes: Shapes) -> BoxDetails | None:
    """Those that the names and shapes of a torchvision detector's outputs show."""
    axes = len(shapes["scores"])  # those that count the images and the boxes
    rows = {name: tuple(shape[axes:]) for name, shape in shapes.items()}
    masks: MaskLayout | None = None
    match rows:
        case {"box_masks": (_, _), "mask_boxes": (4,)}:
            masks = "boxes"
        case {"masks": (1, *sides)} if model.recipe and len(sides) == 2:
            pairs = zip(sides, model.recipe.size, strict=True)
            masks = "tensor" if all(side in (-1, own) for side, own in pairs) else None
    match [rows.get(name) for name in _KEYPOINT_OUTPUTS]:
        case [count, 3], [scored] if count == scored > 0:
            return BoxDetails(masks=masks, keypoints=(default_keypoint_names(count),))
    return BoxDetails(masks=masks) if masks else None


def detail_outputs(model: Traits, shapes: Shapes) -> list[str]:
    """The outputs that hold only details. Raises ModelError if the model lacks one."""
    if not (details := model.box_details):
        return []
    names = [*_MASK_OUTPUTS.get(details.masks or "", ())]
    if details.masks == "prototypes":
        names = [next((name for name, shape in shapes.items() if len(shape) == 4), "prototypes")]
    if details.keypoints and not details.keypoint_fields:
        names += _KEYPOINT_OUTPUTS
    if missing := [name for name in names if name not in shapes]:
        raise ModelError(f"the model gives {listed(shapes)}, and its boxes also need {missing[0]}")
    return names


def box_shapes(model: Traits, shapes: Shapes) -> Shapes:
    """The shapes that the outputs would have without the details."""
    if not model.box_details:
        return shapes
    others, (table, axis, fields) = detail_outputs(model, shapes), _in_table(model, shapes)
    plain = {name: [*shape] for name, shape in shapes.items() if name not in others}
    if table:
        plain[table][axis] = max(0, plain[table][axis] - fields)
    return plain


def box_outputs(model: Traits, outputs: Tensors) -> Tensors:
    """The outputs without the details, as a box layout reads them."""
    if not model.box_details:
        return outputs
    shapes = box_shapes(model, shapes_of(outputs))
    return {name: outputs[name][(*map(slice, shape),)] for name, shape in shapes.items()}


def _in_table(model: Traits, shapes: Shapes) -> tuple[str | None, int, int]:
    """The table that ends in details, if one does; the axis of its fields; and how many."""
    details = model.box_details or BoxDetails()
    if details.masks == "prototypes":
        fields = shapes[detail_outputs(model, shapes)[0]][1]
    else:
        fields = details.keypoint_fields * len(details.keypoints[0]) if details.keypoints else 0
    table = next((name for name, shape in shapes.items() if len(shape) == 3 and fields), None)
    return table, 1 if model.box_layout == "yolov8" else 2, fields


def detail_rows(model: Traits, outputs: Tensors, image: int) -> Tensors:
    """One image's details, with a row for each candidate box. Prototypes are shared by all."""
    if not (details := model.box_details):
        return {}
    shapes = shapes_of(outputs)
    names, (table, axis, fields) = detail_outputs(model, shapes), _in_table(model, shapes)
    if not table:
        has_images = outputs["scores"].ndim == 2
        return {name: outputs[name][image] if has_images else outputs[name] for name in names}
    rows = np.moveaxis(outputs[table], axis, 2)[image, :, -fields:]
    if details.masks:
        return {"weights": rows, "prototypes": outputs[names[0]][image]}
    return {"keypoints": rows.reshape(len(rows), -1, details.keypoint_fields)}


def patch_for(
    layout: MaskLayout, rows: Tensors, index: int, box: Array, placement: Placement
) -> Patch | None:
    """The map of one candidate, placed as its library would place it. `box` is in the tensor."""
    tensor = placement.seen(np.array([(0, 0), placement.tensor]))
    box = box.reshape(2, 2)
    if layout == "prototypes":
        planes, weights, window = rows["prototypes"], rows["weights"][index], placement.seen(box)
        return patch_of(planes, weights, 0, tensor, window, placement, cuts_letterbox=True)
    if layout == "tensor":
        spill = _SPILL * (box[1] - box[0]) + _SPILT_PIXELS
        window = placement.seen(box + np.stack([-spill, spill]))
        return patch_of(rows["masks"][index], _ONE_PLANE, 0.5, tensor, window, placement)
    # torchvision stretches the map over whole pixels of the photo, the last one included.
    extent = np.trunc(placement.seen(rows["mask_boxes"][index].reshape(2, 2)))
    extent[1] += 1
    return patch_of(rows["box_masks"][index, None], _ONE_PLANE, 0.5, extent, extent, placement)


def keypoints_for(
    names: Sequence[str], rows: Tensors, index: int, placement: Placement
) -> list[dict[str, Any]]:
    points = rows["keypoints"][index].astype(np.float32)
    if "keypoints_scores" in rows:  # the peak of a heat map's logits
        scores = np.exp(-np.logaddexp(0, -rows["keypoints_scores"][index].astype(np.float32)))
    else:  # a model that was trained without visibility has no third field
        scores = points[:, 2] if points.shape[1] > 2 else np.ones(len(points), np.float32)
    if not (np.isfinite(points).all() and np.isfinite(scores).all()):
        raise ModelError("the model's keypoints are not finite")
    in_photo = placement.upright_points(
        placement.seen(points[:, :2]).clip(0, placement.size)
    ).round(2)
    return [
        {"name": name, "x": x, "y": y, "score": score}
        for name, (x, y), score in zip(names, in_photo.tolist(), scores, strict=True)
    ]
