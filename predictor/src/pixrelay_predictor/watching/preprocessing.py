"""Finds the resizing and normalising that a model does itself, before its first layer."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec
from pixrelay.model.info import ModelInfo
from pixrelay_predictor.sources import ModelSource
from pixrelay_predictor.watching.levels import GREYS, own_levels
from pixrelay_predictor.watching.operations import EnoughError, Marks, Operation, watch

Size = tuple[int, int]

_LAYER = re.compile(r"conv(?!ert)|linear$|mm$|matmul|_norm")
_RESIZE = re.compile(r"upsample|adaptive_avg_pool")
_TEMPLATE = re.compile(r"^new_|_like$|_as$")  # these take a shape or a type, and no pixels
_PHOTOS = ((330, 440), (700, 525))  # no model's own size, and no side alike if rounded to 64s


@dataclass
class _Way:
    """Of one image, as far as the first layer."""

    resize: str = ""  # the operation, if there is one
    resized_from: Size | None = None
    resized_to: Size | None = None
    resized_values: int = 0
    by_factor: bool = False
    arrives: torch.Tensor | None = None
    # Of the whole run, if it resizes:
    sizes_made: set[Size] = field(default_factory=set)  # each from the image itself
    uses_unresized: bool = False


def with_own_preprocessing(
    stated: ModelInfo,
    source: ModelSource,
    spec: TensorSpec,
    module: torch.nn.Module,
    example: torch.Tensor,
) -> ModelInfo:
    """For a model that states no recipe: one that leaves out what the model does itself."""
    if (recipe := source.default_recipe(stated)) is None:
        return stated
    levels = _levels(module, example) if example.is_floating_point() else {}
    free = not stated.inputs or -1 in spec.shape[-3:]
    if any(type(part).__name__ == "GeneralizedRCNNTransform" for part in module.modules()):
        geometry = None  # whatever its size, its boxes are in the pixels of the image that it gets
    else:
        geometry = _geometry(module, example, recipe, free)
    if geometry and "resize" in geometry and recipe.mode != "crop":
        geometry = None  # it crops, so its boxes or its map would not cover the tensor
    if geometry is None:
        problem = "it resizes each photo itself, in a way that no recipe of one size can feed"
        stated = replace(stated, recipe_problem=problem)
    if not (levels or geometry):
        return stated
    fitted = recipe.updated(levels | (geometry or {}))
    if fitted.size != recipe.size and not stated.inputs:  # tensors of the default size still fit
        stated = replace(stated, inputs=(TensorSpec("FP32", (-1, 3, -1, -1)),))
    does = " and ".join(["resizes"] * bool(geometry) + ["normalises"] * bool(levels))
    return stated.decided(f"the model {does} by itself", recipe=fitted)


def _levels(module: torch.nn.Module, example: torch.Tensor) -> dict[str, Any]:
    dark, light = (_way(module, torch.full_like(example, grey)).arrives for grey in GREYS)
    if dark is None or light is None:
        return {}
    return own_levels(dark.double().numpy(force=True), light.double().numpy(force=True))


def _geometry(
    module: torch.nn.Module, example: torch.Tensor, recipe: Recipe, free: bool
) -> dict[str, Any] | None:
    """Fields with which the model sees what it would cut from the whole photo. None: no such."""

    def way_of(size: Size) -> _Way:
        shape = recipe.updated({"size": size}).shape
        return _way(module, example.new_ones((*example.shape[:-3], *shape)))

    sizes: tuple[Size, ...] = _PHOTOS
    ways = [way_of(size) for size in sizes if free]
    if not ways or any(way.arrives is None for way in ways):
        sizes, ways = (recipe.size,), [way_of(recipe.size)]
    first, last = ways[0], ways[-1]
    if not (first.resized_to and last.resized_to) or first.arrives is None or last.arrives is None:
        return {}
    if first.uses_unresized:
        return {}  # the resized copy feeds only a branch
    # A program of one size can't be tried on two photos, but its operation names the factor.
    if not set(first.resized_to) & set(last.resized_to) or (first.by_factor and len(ways) == 1):
        return {}  # by a factor, which is part of the network
    if first.resized_from != sizes[0] or first.arrives.shape != last.arrives.shape:
        return None
    if len(ways) > 1 and len(first.sizes_made) > 1:
        return None
    kind = next((name for name in ("bicubic", "nearest") if name in first.resize), "bilinear")
    size = first.resized_to if len(ways) > 1 else recipe.size
    crops = first.arrives.numel() < first.resized_values
    if first.resized_to != last.resized_to:  # it keeps the shape, and then crops or pads
        if min(first.resized_to) != min(last.resized_to) or not crops:
            return None
        return {"size": min(size), "resize": min(size), "interpolation": kind}
    if crops and len(ways) == 1:
        return {"resize": min(size), "interpolation": kind}
    return {"size": size, "mode": "squash", "interpolation": kind}


def _way(module: torch.nn.Module, image: torch.Tensor) -> _Way:
    way, from_image, unresized = _Way(), Marks(), Marks()
    from_image.set([image], True)
    unresized.set([image], True)

    def notice(operation: Operation) -> None:
        resizes, is_layer = _RESIZE.search(operation.name), _LAYER.search(operation.name)
        inputs = operation.inputs
        if _TEMPLATE.search(operation.name):
            inputs = inputs[:1] if operation.name.endswith("_as") else []
        source = next((tensor for tensor in inputs if tensor in from_image), None)
        takes_unresized = any(tensor in unresized for tensor in inputs)
        from_image.set(operation.outputs, source is not None)
        unresized.set(operation.outputs, takes_unresized and not resizes)
        if resizes and takes_unresized:
            way.sizes_made.add(_size(operation.outputs[0]))
        if source is not None and way.arrives is None:
            if resizes:
                way.resize, way.resized_to = operation.name, _size(operation.outputs[0])
                way.resized_values = operation.outputs[0].numel()
                way.by_factor = any(map(operation.arguments.get, ("scales_h", "scale_factors")))
                way.resized_from = way.resized_from or _size(source)
            elif is_layer:
                way.arrives = (
                    source.dequantize() if source.is_quantized else source.to_dense()
                ).clone()
        if is_layer and takes_unresized:
            way.uses_unresized = True
            raise EnoughError

    outputs = watch(module, [image], notice).values()
    way.uses_unresized |= any(isinstance(t, torch.Tensor) and t in unresized for t in outputs)
    return way


def _size(images: torch.Tensor) -> Size:
    return images.shape[-2], images.shape[-1]
