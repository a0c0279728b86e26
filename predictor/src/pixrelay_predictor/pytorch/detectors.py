"""Wraps torchvision's detectors, from any format, so that they return tensors of a fixed shape."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import affine_grid, grid_sample, pad

from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.overrides import Overrides
from pixrelay_predictor.pytorch import TorchModel

# The model normalises by itself. The other two fields match how it resizes.
_AS_IT_DOES = {"mean": 0, "std": 1, "antialias": False, "rounding": "down"}
_MAY_PREPROCESS = (
    "its code may change what its detector sees; if it doesn't, --recipe '{}' confirms the "
    "detector's own"
)
_BOXES = "boxes", "scores", "labels"
_DETAILS = "box_masks", "mask_boxes", "keypoints", "keypoints_scores"
_USUAL_MASK_SIDE = 28
_CUT_MASK_SIDE = 120  # four samples for each cell of the usual mask and its border


class PaddedBoxes(torch.nn.Module):
    """Gives each image the same number of boxes. Those that were not found score 0.

    A mask is given as a small map, `box_masks`, and the rectangle that it covers, `mask_boxes`.
    """

    def __init__(self, module: torch.nn.Module, count: int, *, has_details: bool) -> None:
        super().__init__()
        self.module = module
        self.count = count
        self.names = _BOXES + _DETAILS * has_details
        self.training = False

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        is_script = isinstance(self.module, torch.jit.ScriptModule)
        found = self.module(list(images) if is_script else images)
        found = found[1] if isinstance(found, tuple) else found  # a script's losses come first
        if "box_masks" in self.names:
            found = [image | _box_masks(image) for image in found]
        return {
            name: torch.stack([self._padded(image[name]) for image in found])
            for name in self.names
            if name in _BOXES or name in found[0]
        }

    def _padded(self, rows: torch.Tensor) -> torch.Tensor:
        return pad(rows, (0, 0) * (rows.dim() - 1) + (0, self.count - len(rows)))


def _box_masks(found: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """torchvision gives each mask a border of zeros, and widens its box to match."""
    if (masks := found.get("unpasted_masks")) is not None:
        rectangles = _widened(found["boxes"], masks.shape[-1])
        return {"box_masks": pad(masks[:, 0], (1, 1, 1, 1)), "mask_boxes": rectangles}
    if (masks := found.get("masks")) is None:
        return {}
    rectangles = _widened(found["boxes"], _USUAL_MASK_SIDE)
    return {"box_masks": _cut_out(masks.float(), rectangles), "mask_boxes": rectangles}


def _widened(boxes: torch.Tensor, cells: int) -> torch.Tensor:
    border = (boxes[:, 2:] - boxes[:, :2]) / cells
    return torch.cat([boxes[:, :2] - border, boxes[:, 2:] + border], 1)


def _cut_out(masks: torch.Tensor, rectangles: torch.Tensor) -> torch.Tensor:
    """Undoes the pasting into the image, which a script or the user's module has done."""
    shape = [len(masks), 1, _CUT_MASK_SIDE, _CUT_MASK_SIDE]
    if not len(masks):
        return masks.new_zeros(shape)[:, 0]
    size, pixels = masks.new_tensor(masks.shape[:1:-1]), rectangles.trunc()
    start, stop = pixels[:, :2] / size, (pixels[:, 2:] + 1) / size
    with torch.autocast(masks.device.type, enabled=False):  # 16 bits can't address a pixel
        moves = torch.cat([torch.diag_embed(stop - start), (start + stop - 1)[..., None]], 2)
        grid = affine_grid(moves, shape, align_corners=False)
        return grid_sample(masks, grid, padding_mode="border", align_corners=False)[:, 0]


def detector_in(module: torch.nn.Module) -> Any:
    """The torchvision detector inside the module, or None."""
    return next(filter(_is_detector, module.modules()), None)


def with_padded_boxes(model: TorchModel, overrides: Overrides) -> TorchModel:
    """Wraps a torchvision detector. Other models, and a user's with another task, are unchanged."""
    detector = detector_in(model.module)
    # Inside a module of the user's, a detector's boxes need not be what comes out.
    detects = overrides.allows("detection") and (overrides.task or detector is model.module)
    if detector is None or not (detects or model.from_library):
        return model
    labels, classes = overrides.labels or model.facts.labels, _class_count(detector)
    if labels and classes not in (None, len(labels)):
        raise StartupError(
            f"there are {len(labels)} labels, but the model has {classes} classes; "
            "torchvision counts the background, as the first"
        )
    facts = model.facts.decided("it is a detector", task="detection", box_layout="torchvision")
    facts = replace(facts, shown_recipe=_recipe(detector.transform))
    heads = getattr(detector, "roi_heads", detector)
    if not facts.recipe:
        problem = "" if detector is model.module else _MAY_PREPROCESS
        facts = facts.decided("its own transform", recipe=facts.shown_recipe)
        facts = replace(facts, recipe_problem=problem)
    has_details = overrides.allows("detection") and not overrides.lists_outputs
    if detector is model.module and not isinstance(detector, torch.jit.ScriptModule):
        _resize_only_once(detector.transform)
        _leave_masks_unpasted(detector.transform)
        if not has_details:
            heads.mask_roi_pool = heads.keypoint_roi_pool = None
    padded = PaddedBoxes(model.module, heads.detections_per_img, has_details=has_details)
    return replace(model, module=padded, facts=facts)


def _class_count(detector: Any) -> int | None:
    """None if its head is the user's own."""
    for part in detector.modules():
        if hasattr(part, "cls_score"):  # of the two-stage ones
            return len(part.cls_score.weight)
    head = getattr(getattr(detector, "head", None), "classification_head", None)
    return getattr(head, "num_classes", None) or getattr(head, "num_columns", None)


def _is_detector(module: torch.nn.Module) -> bool:
    transform = getattr(module, "transform", None)
    name = getattr(transform, "original_name", type(transform).__name__)
    return name == "GeneralizedRCNNTransform"


def _recipe(transform: Any) -> Recipe:
    if fixed := transform.fixed_size:
        return Recipe.model_validate(_AS_IT_DOES | {"mode": "squash", "size": fixed[::-1]})
    # A small photo is sent to the predictor at its own size, and the model enlarges it.
    size = transform.min_size[-1], transform.max_size
    return Recipe.model_validate(_AS_IT_DOES | {"mode": "fit", "size": size, "enlarge": False})


def _resize_only_once(transform: Any) -> None:
    """Stops the model from resizing a resized photo again, when rounding left it a pixel short."""
    resize, shortest, longest = transform.resize, transform.min_size[-1], transform.max_size

    def unless_done(image: torch.Tensor, target: Any = None) -> Any:
        short, long = sorted(image.shape[-2:])
        is_done = min(shortest - short, longest - long) == 1 and not transform.fixed_size
        return (image, target) if is_done else resize(image, target)

    transform.resize = unless_done


def _leave_masks_unpasted(transform: Any) -> None:
    """Pasted into the image, a hundred masks would take 400 MB."""
    postprocess = transform.postprocess

    def without_masks(found: list[dict[str, torch.Tensor]], *sizes: Any) -> Any:
        for image in found:
            if "masks" in image:
                image["unpasted_masks"] = image.pop("masks")
        return postprocess(found, *sizes)

    transform.postprocess = without_masks
